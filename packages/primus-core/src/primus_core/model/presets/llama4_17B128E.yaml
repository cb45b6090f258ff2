model:
  preset: llama4_17B16E
  qk_l2_norm: false
  rope_scaling: null
  moe: {experts: 128, every: 2}
data:
  tokenizer: meta-llama/Llama-4-Maverick-17B-128E
