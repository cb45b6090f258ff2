model:
  preset: qwen3_8B
  num_layers: 40
  hidden_size: 5120
  ffn_hidden_size: 17408
  num_heads: 40
data:
  tokenizer: Qwen/Qwen3-14B
