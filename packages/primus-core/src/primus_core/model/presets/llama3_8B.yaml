model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_heads: 32
  num_kv_heads: 8
  vocab_size: 128256
  max_positions: 8192
  rope_theta: 500000
data:
  tokenizer: meta-llama/Meta-Llama-3-8B
