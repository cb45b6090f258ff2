model:
  preset: qwen2.5_7B
  num_layers: 24
  hidden_size: 896
  ffn_hidden_size: 4864
  num_heads: 14
  num_kv_heads: 2
  vocab_size: 151936
  max_positions: 32768
  tie_embeddings: true
data:
  tokenizer: Qwen/Qwen2.5-0.5B
