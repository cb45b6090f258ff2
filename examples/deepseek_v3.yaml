# 128 nodes. Its 61 layers do not divide evenly, so the last stage, which also has the loss, takes one.
extends: base.yaml
model: deepseek_v3
train: {global_batch_size: 4096, micro_batch_size: 1, recompute: full}
parallel: {pipeline: 16, expert: 64}
launch: {nodes: 128}
megatron: {decoder_last_pipeline_num_layers: 1}
