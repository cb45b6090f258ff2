# Teaches SmolLM2 to write a spoken order as a ticket. Two CPU cores are enough.
# The records are generated from a few sentence patterns. No dish in held_out.jsonl is trained on.
output: ../../runs/orders
model: {from: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {files: [orders.jsonl], eval_files: [held_out.jsonl], seq_length: 256}
train: {task: sft, epochs: 1, global_batch_size: 1}
lora: {rank: 8}
optimizer: {lr: 2e-3, warmup_steps: 2}
eval: {steps: 2}
launch: {processes: 1}
log: {every: 4}
