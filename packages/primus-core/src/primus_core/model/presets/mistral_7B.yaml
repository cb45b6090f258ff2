model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_heads: 32
  num_kv_heads: 8
  vocab_size: 32000
  max_positions: 32768
  mixers: [sliding]
  window: 4096
data:
  tokenizer: mistralai/Mistral-7B-v0.1
