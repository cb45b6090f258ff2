model:
  preset: llama3_8B
  max_positions: 131072
  rope_scaling: {type: llama3, factor: 8}
data:
  tokenizer: meta-llama/Llama-3.1-8B
