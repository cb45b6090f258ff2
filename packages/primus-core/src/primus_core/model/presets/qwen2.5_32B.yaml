model:
  preset: qwen2.5_14B
  num_layers: 64
  ffn_hidden_size: 27648
data:
  tokenizer: Qwen/Qwen2.5-32B
