model:
  preset: qwen3_30B_A3B
  num_layers: 94
  hidden_size: 4096
  ffn_hidden_size: 12288
  num_heads: 64
  moe: {ffn_hidden_size: 1536}
data:
  tokenizer: Qwen/Qwen3-235B-A22B
