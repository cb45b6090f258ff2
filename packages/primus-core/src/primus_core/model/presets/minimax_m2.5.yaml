# MiniMax-M2, M2.1 and M2.7 have the same shape.
model:
  num_layers: 62
  hidden_size: 3072
  ffn_hidden_size: 1536
  num_heads: 48
  num_kv_heads: 8
  head_dim: 128
  vocab_size: 200064
  max_positions: 196608
  qk_norm_across_heads: true
  norm_eps: 1e-6
  rope_theta: 5000000
  rope_fraction: 0.5
  moe: {experts: 256, top_k: 8, ffn_hidden_size: 1536, score: sigmoid, expert_bias: true, balance_loss: 1e-4}
data:
  tokenizer: MiniMaxAI/MiniMax-M2.5
