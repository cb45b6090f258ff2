# Eight nodes.
extends: base.yaml
model: llama4_17B16E
train: {global_batch_size: 256, micro_batch_size: 1, recompute: full}
parallel: {pipeline: 8, expert: 8}
launch: {nodes: 8}
