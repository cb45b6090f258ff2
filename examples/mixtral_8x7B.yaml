# Four nodes, with an expert on each GPU of a node.
extends: base.yaml
model: mixtral_8x7B
train: {global_batch_size: 256, micro_batch_size: 1}
parallel: {pipeline: 4, expert: 8}
launch: {nodes: 4}
