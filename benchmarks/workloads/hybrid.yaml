# Qwen3.5-35B-A3B cut to 4 layers and 64 experts, 16 rows of 4,096 tokens a step, on one GPU.
extends: dense.yaml
model: {preset: qwen3_5_35B_A3B, num_layers: 4, moe: {experts: 64}}
train: {micro_batch_size: 2}
