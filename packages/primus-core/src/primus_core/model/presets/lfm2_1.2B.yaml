model:
  num_layers: 16
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_heads: 32
  num_kv_heads: 8
  vocab_size: 65536
  max_positions: 128000
  tie_embeddings: true
  qk_norm: true
  rope_theta: 1000000
  mixers: [
    short_conv, short_conv, attention, short_conv, short_conv, attention, short_conv, short_conv, attention,
    short_conv, attention, short_conv, attention, short_conv, attention
  ]
data:
  tokenizer: LiquidAI/LFM2-1.2B
