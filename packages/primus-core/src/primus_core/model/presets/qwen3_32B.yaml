model:
  preset: qwen3_8B
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 25600
  num_heads: 64
data:
  tokenizer: Qwen/Qwen3-32B
