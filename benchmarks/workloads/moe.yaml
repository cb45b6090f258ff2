# Qwen3-30B-A3B cut to 4 layers, 16 rows of 4,096 tokens a step, on one GPU.
extends: dense.yaml
model: {preset: qwen3_30B_A3B, num_layers: 4}
train: {micro_batch_size: 2}
