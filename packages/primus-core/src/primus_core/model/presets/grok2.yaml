# Grok 2's sizes, on the same layers as grok1.
model:
  preset: grok1
  hidden_size: 8192
  num_heads: 64
  max_positions: 131072
  tie_embeddings: false
  moe: {ffn_hidden_size: 16384, shared_ffn_hidden_size: 32768}
