# One node, data parallel.
extends: base.yaml
model: mamba2_370M
data: {seq_length: 2048}
train: {global_batch_size: 256, micro_batch_size: 8}
