model:
  preset: gemma2_2B
  num_layers: 46
  hidden_size: 4608
  ffn_hidden_size: 36864
  num_heads: 32
  num_kv_heads: 16
  head_dim: 128
  query_pre_attn_scalar: 144
data:
  tokenizer: google/gemma-2-27b
