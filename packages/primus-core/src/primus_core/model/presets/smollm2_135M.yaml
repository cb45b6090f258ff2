model:
  num_layers: 30
  hidden_size: 576
  ffn_hidden_size: 1536
  num_heads: 9
  num_kv_heads: 3
  vocab_size: 49152
  max_positions: 8192
  tie_embeddings: true
  rope_theta: 100000
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
