# Llama 3.2 1B learning from a teacher, 64 samples a step, on one GPU. post_training.py writes both, and the samples.
model: {preset: llama3.2_1B}
data: {files: [samples.jsonl], tokenizer: bytes, seq_length: 4096, held_out: 0}
train: {task: distill, steps: 5, global_batch_size: 16, micro_batch_size: 4, precision: bf16}
distill: {teacher: llama3.2_3B}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1, device: gpu}
