# The tiny model on the built-in text, from weights that every engine draws alike.
model: tiny
data: {seq_length: 64}
train: {steps: 60, global_batch_size: 8, micro_batch_size: 4, precision: fp32}
optimizer: {lr: 2e-3, min_lr: 2e-4, warmup_steps: 10}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1, device: cpu}
