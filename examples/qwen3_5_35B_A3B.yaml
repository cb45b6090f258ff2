# Four nodes.
extends: base.yaml
model: qwen3_5_35B_A3B
train: {global_batch_size: 256, micro_batch_size: 1}
parallel: {pipeline: 2, expert: 8}
launch: {nodes: 4}
