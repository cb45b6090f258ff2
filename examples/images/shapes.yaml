# Teaches a small Qwen3-VL to name drawn shapes. Two CPU cores are enough.
# First run draw.py, which writes the drawings and the model's random weights.
output: ../../runs/shapes
model: {from: ./generated/model}
data: {files: [generated/train.jsonl], eval_files: [generated/held_out.jsonl], seq_length: 512}
train: {task: sft, epochs: 3, global_batch_size: 1}
optimizer: {lr: 2e-3, warmup_steps: 10}
eval: {steps: 3}
launch: {processes: 1}
log: {every: 20}
