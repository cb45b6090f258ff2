# 135M parameters, 300 steps, 6.1M tokens. benchmarks/convergence.py supplies the text.
model: {preset: smollm2_135M, init: portable}
data: {seq_length: 512, held_out: 0.02}
train: {steps: 300, global_batch_size: 40, micro_batch_size: 40, precision: bf16}
optimizer: {lr: 1e-3, min_lr: 1e-4, warmup_steps: 60}
checkpoint: {enabled: false}
eval: {steps: 10}
launch: {processes: 1, device: gpu}
