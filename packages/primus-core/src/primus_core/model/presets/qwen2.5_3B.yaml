model:
  preset: qwen2.5_0.5B
  num_layers: 36
  hidden_size: 2048
  ffn_hidden_size: 11008
  num_heads: 16
data:
  tokenizer: Qwen/Qwen2.5-3B
