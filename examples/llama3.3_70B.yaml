# Eight nodes, with tensor parallelism inside each.
extends: base.yaml
model: llama3.3_70B
data: {seq_length: 8192}
train: {global_batch_size: 256, micro_batch_size: 1}
parallel: {tensor: 8, pipeline: 4, virtual_stages: 5}
launch: {nodes: 8}
