model:
  preset: qwen3_0.6B
  num_layers: 36
  hidden_size: 2560
  ffn_hidden_size: 9728
  num_heads: 32
data:
  tokenizer: Qwen/Qwen3-4B
