# Goes on from lora.yaml's run, and teaches it that an order which names no size is large.
# The pairs are generated from its records. No dish in held_out_pairs.jsonl is trained on.
output: ../../runs/orders-dpo
model: {from: ../../runs/orders}
data: {files: [pairs.jsonl], eval_files: [held_out_pairs.jsonl], seq_length: 192}
train: {task: dpo, epochs: 1, global_batch_size: 2}
dpo: {beta: 0.3}
optimizer: {lr: 4e-4, warmup_steps: 2}
launch: {processes: 1}
log: {every: 4}
