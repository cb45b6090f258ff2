model:
  num_layers: 36
  hidden_size: 2048
  ffn_hidden_size: 11008
  num_heads: 16
  num_kv_heads: 4
  vocab_size: 128256
  max_positions: 65536
  tie_embeddings: true
  mixers: [attention, attention, attention, nope]
  norm_eps: 1e-6
  rope_theta: 5000000
data:
  tokenizer: HuggingFaceTB/SmolLM3-3B
