# A whole pretraining recipe at a size for two CPU cores, on this repository's own text. docs/pretraining.md explains it.
# CORPUS=s3://BUCKET/FOLDER reads a copy of the repository from an object store.
output: ../../runs/recipe
model:
  preset: tiny
  init: portable
  num_layers: 2
  hidden_size: 64
  moe: {experts: 4, top_k: 2, ffn_hidden_size: 32, z_loss: 1e-3}
data:
  files:
    - {path: "${CORPUS:../..}/docs/*.md", weight: 9}
    - {path: "${CORPUS:../..}/examples/finetuning/orders.jsonl", text_field: prompt, weight: 1}
  held_out: 0
  seq_length: 64
  document_masking: true
train: {tokens: 20K, global_batch_size: 4, z_loss: 1e-4, skip_data: [5-6]}
optimizer:
  lr: 1e-3
  warmup_ratio: 0.1
  schedule: wsd
  cooldown_steps: 10
  decay_embeddings: false
  skip_spikes: 6
phases:
  # The batch size ramps up.
  - after_steps: 10
    train: {global_batch_size: 8}
  # The context grows, and the mix changes while the learning rate falls.
  - after_tokens: 15K
    data:
      seq_length: 128
      files:
        - {path: "${CORPUS:../..}/docs/*.md", weight: 1}
        - {path: "${CORPUS:../..}/examples/finetuning/orders.jsonl", text_field: prompt, weight: 1}
    train: {global_batch_size: 4}
    model: {rope_theta: 50000}
eval:
  every: 10
  steps: 2
  sets:
    prose: ${CORPUS:../..}/README.md
    orders: {path: "${CORPUS:../..}/examples/finetuning/held_out.jsonl", text_field: prompt}
checkpoint: {every: 4, keep: 1, keep_every: 20}
log: {every: 5, layers_every: 10}
