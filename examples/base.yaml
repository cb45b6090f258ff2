# What the full-size examples share. They train on random tokens: to train on text, add
# `--data.mock false --data.files corpus.jsonl`.
# Their layouts pass `primus config check`, and are starting points that have not been run at this size.
data: {mock: true, seq_length: 4096}
train: {steps: 1000}
optimizer: {lr: 3e-4, min_lr: 3e-5, warmup_steps: 100}
launch: {processes: 8}
