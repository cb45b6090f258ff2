model:
  preset: gemma2_2B
  num_layers: 42
  hidden_size: 3584
  ffn_hidden_size: 14336
  num_heads: 16
  num_kv_heads: 8
data:
  tokenizer: google/gemma-2-9b
