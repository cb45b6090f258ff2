model:
  num_layers: 36
  hidden_size: 4096
  ffn_hidden_size: 12288
  num_heads: 32
  num_kv_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_positions: 40960
  qk_norm: true
  norm_eps: 1e-6
  rope_theta: 1000000
data:
  tokenizer: Qwen/Qwen3-8B
