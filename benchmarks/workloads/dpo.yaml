# DPO of Llama 3.2 1B on 32 pairs a step, on one GPU. post_training.py writes the weights and the pairs.
model: {preset: llama3.2_1B, init: portable}
data: {files: [samples.jsonl], tokenizer: bytes, seq_length: 4096, held_out: 0}
train: {task: dpo, steps: 6, global_batch_size: 16, micro_batch_size: 4, precision: bf16}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1, device: gpu}
