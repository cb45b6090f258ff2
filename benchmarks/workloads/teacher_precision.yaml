# One step of distillation on 2,048 tokens of text. teacher_precision.py names the models and the file.
data: {seq_length: 512, held_out: 0}
train: {task: distill, steps: 1, global_batch_size: 4, micro_batch_size: 1}
distill: {teacher: HuggingFaceTB/SmolLM2-135M-Instruct, data: text}
checkpoint: {enabled: false}
eval: {steps: 0}
launch: {processes: 1}
