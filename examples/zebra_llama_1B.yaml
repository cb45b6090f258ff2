# One node, data parallel.
extends: base.yaml
model: zebra_llama_1B
train: {global_batch_size: 128, micro_batch_size: 4}
