# SmolLM2-135M, one row of 1,024 tokens at a time, where launching kernels takes longer than running them.
extends: dense.yaml
model: {preset: smollm2_135M}
data: {seq_length: 1024}
train: {micro_batch_size: 1}
