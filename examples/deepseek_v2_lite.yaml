# One node.
extends: base.yaml
model: deepseek_v2_lite
train: {global_batch_size: 128, micro_batch_size: 1}
parallel: {expert: 8}
