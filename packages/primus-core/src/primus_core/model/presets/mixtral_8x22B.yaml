model:
  preset: mixtral_8x7B
  num_layers: 56
  hidden_size: 6144
  ffn_hidden_size: 16384
  num_heads: 48
  max_positions: 65536
  moe: {ffn_hidden_size: 16384}
data:
  tokenizer: mistralai/Mixtral-8x22B-v0.1
