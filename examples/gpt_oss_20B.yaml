# Two nodes.
extends: base.yaml
model: gpt_oss_20B
train: {global_batch_size: 128, micro_batch_size: 1}
parallel: {pipeline: 2, expert: 8}
launch: {nodes: 2}
