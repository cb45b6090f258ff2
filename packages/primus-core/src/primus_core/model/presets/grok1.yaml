# Grok-1's sizes on Mixtral's layers, as AMD's Primus trains it. grok1_314B has xAI's layers.
model:
  num_layers: 64
  hidden_size: 6144
  ffn_hidden_size: 32768
  num_heads: 48
  num_kv_heads: 8
  vocab_size: 131072
  max_positions: 8192
  tie_embeddings: true
  rope_theta: 1000000
  init_std: 0.01
  moe: {experts: 8, top_k: 2, ffn_hidden_size: 32768, balance_loss: 0.01}
data:
  tokenizer: mistralai/Mixtral-8x22B-v0.1
