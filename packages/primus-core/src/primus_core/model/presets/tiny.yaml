model:
  num_layers: 4
  hidden_size: 128
  ffn_hidden_size: 384
  num_heads: 4
  num_kv_heads: 2
  vocab_size: 384
  init: portable
data:
  seq_length: 128
