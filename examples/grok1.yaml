# Sixteen nodes, with an expert on each GPU of a node.
extends: base.yaml
model: grok1
train: {global_batch_size: 512, micro_batch_size: 1, recompute: full}
parallel: {pipeline: 16, expert: 8}
launch: {nodes: 16}
