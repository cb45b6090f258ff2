model:
  preset: olmo2_7B
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 27648
  num_heads: 40
  num_kv_heads: 8
data:
  tokenizer: allenai/OLMo-2-0325-32B
