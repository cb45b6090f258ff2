# One node, data parallel.
extends: base.yaml
model: llama3.2_1B
train: {global_batch_size: 128, micro_batch_size: 4}
