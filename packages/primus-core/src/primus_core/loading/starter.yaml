# What `primus train` does with no file and no model: about a minute on two cores.
data: {held_out: 0.02}
train: {steps: 200}
optimizer: {lr: 3e-3, min_lr: 3e-4, warmup_steps: 20}
eval: {every: 100}
log: {every: 20}
