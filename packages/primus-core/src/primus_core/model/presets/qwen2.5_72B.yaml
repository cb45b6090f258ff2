model:
  preset: qwen2.5_14B
  num_layers: 80
  hidden_size: 8192
  ffn_hidden_size: 29568
  num_heads: 64
data:
  tokenizer: Qwen/Qwen2.5-72B
