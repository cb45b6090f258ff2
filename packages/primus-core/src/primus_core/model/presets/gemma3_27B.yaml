model:
  preset: gemma3_4B
  num_layers: 62
  hidden_size: 5376
  ffn_hidden_size: 21504
  num_heads: 32
  num_kv_heads: 16
  head_dim: 128
  query_pre_attn_scalar: 168
data:
  tokenizer: google/gemma-3-27b-pt
