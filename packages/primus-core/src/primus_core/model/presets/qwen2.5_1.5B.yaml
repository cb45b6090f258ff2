model:
  preset: qwen2.5_0.5B
  num_layers: 28
  hidden_size: 1536
  ffn_hidden_size: 8960
  num_heads: 12
  max_positions: 131072
data:
  tokenizer: Qwen/Qwen2.5-1.5B
