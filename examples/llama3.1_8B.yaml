# One node, data parallel.
extends: base.yaml
model: llama3.1_8B
train: {global_batch_size: 128, micro_batch_size: 1, recompute: selective}
