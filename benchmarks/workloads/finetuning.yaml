# Llama 3.2 1B on packed samples, 16 rows of 4,096 tokens a step, on one GPU. finetuning.py writes the samples.
model: {preset: llama3.2_1B, init: portable}
data: {files: [samples.jsonl], tokenizer: bytes, seq_length: 4096, held_out: 0}
train: {task: sft, steps: 8, global_batch_size: 16, micro_batch_size: 4, precision: bf16}
optimizer: {lr: 1e-5}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1, device: gpu}
