# One node, data parallel.
extends: base.yaml
model: qwen2.5_7B
train: {global_batch_size: 128, micro_batch_size: 1}
