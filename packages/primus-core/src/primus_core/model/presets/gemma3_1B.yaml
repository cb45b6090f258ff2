model:
  num_layers: 26
  hidden_size: 1152
  ffn_hidden_size: 6912
  num_heads: 4
  num_kv_heads: 1
  head_dim: 256
  vocab_size: 262144
  max_positions: 32768
  tie_embeddings: true
  scale_embeddings: true
  mixers: [sliding, sliding, sliding, sliding, sliding, attention]
  window: 512
  qk_norm: true
  activation: geglu
  norm_eps: 1e-6
  zero_centered_norms: true
  post_norms: true
  rope_theta: 1000000
  sliding_rope_theta: 10000
data:
  tokenizer: google/gemma-3-1b-pt
