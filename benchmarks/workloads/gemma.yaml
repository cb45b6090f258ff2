# Gemma 3 1B, 8 rows of 4,096 tokens a step, on one GPU.
extends: dense.yaml
model: gemma3_1B
train: {steps: 6, global_batch_size: 8, micro_batch_size: 4}
