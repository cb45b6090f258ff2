model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_heads: 32
  num_kv_heads: 8
  vocab_size: 32000
  max_positions: 32768
  rope_theta: 1000000
  moe: {experts: 8, top_k: 2, ffn_hidden_size: 14336, balance_loss: 0.01}
data:
  tokenizer: mistralai/Mixtral-8x7B-v0.1
