model:
  num_layers: 40
  hidden_size: 5120
  ffn_hidden_size: 17920
  num_heads: 40
  num_kv_heads: 10
  vocab_size: 100352
  max_positions: 16384
  rope_theta: 250000
data:
  tokenizer: microsoft/phi-4
