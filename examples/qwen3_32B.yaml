# Two nodes.
extends: base.yaml
model: qwen3_32B
train: {global_batch_size: 128, micro_batch_size: 1}
parallel: {tensor: 8}
launch: {nodes: 2}
