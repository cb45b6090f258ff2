model:
  preset: olmo3_7B
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 27648
  num_heads: 40
  num_kv_heads: 8
data:
  tokenizer: allenai/Olmo-3-1125-32B
