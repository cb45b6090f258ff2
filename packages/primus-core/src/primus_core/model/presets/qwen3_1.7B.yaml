model:
  preset: qwen3_0.6B
  hidden_size: 2048
  ffn_hidden_size: 6144
data:
  tokenizer: Qwen/Qwen3-1.7B
