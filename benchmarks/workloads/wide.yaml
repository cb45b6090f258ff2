# Llama 3.1 8B cut to 8 layers, 8 rows of 8,192 tokens a step, on one GPU.
extends: dense.yaml
model: {preset: llama3.1_8B, num_layers: 8}
data: {seq_length: 8192}
train: {global_batch_size: 8, micro_batch_size: 1}
