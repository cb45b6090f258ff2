model:
  num_layers: 40
  hidden_size: 4096
  ffn_hidden_size: 13696
  num_heads: 32
  num_kv_heads: 2
  head_dim: 128
  vocab_size: 151552
  max_positions: 32768
  qkv_bias: true
  post_norms: true
  rope_fraction: 0.5
  rope_adjacent: true
data:
  tokenizer: zai-org/GLM-4-9B-0414
