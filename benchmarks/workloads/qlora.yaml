# LoRA on Llama 3.1 8B, a row of 2,048 tokens at a time, on one GPU. qlora.py writes the weights.
model: {preset: llama3.1_8B, init: portable}
data: {mock: true, seq_length: 2048}
train: {steps: 6, global_batch_size: 4, micro_batch_size: 1, precision: bf16, recompute: full}
lora: {rank: 16, tokens: []}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1, device: gpu}
