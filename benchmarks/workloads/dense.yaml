# Llama 3.2 1B, 16 rows of 4,096 tokens a step, on one GPU.
model: llama3.2_1B
data: {mock: true, seq_length: 4096}
train: {steps: 8, global_batch_size: 16, micro_batch_size: 4, precision: bf16}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1, device: gpu}
