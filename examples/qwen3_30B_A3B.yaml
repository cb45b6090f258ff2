# Two nodes.
extends: base.yaml
model: qwen3_30B_A3B
train: {global_batch_size: 256, micro_batch_size: 1}
parallel: {pipeline: 2, expert: 8}
launch: {nodes: 2}
