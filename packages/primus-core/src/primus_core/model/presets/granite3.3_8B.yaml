model:
  num_layers: 40
  hidden_size: 4096
  ffn_hidden_size: 12800
  num_heads: 32
  num_kv_heads: 8
  vocab_size: 49159
  max_positions: 131072
  tie_embeddings: true
  embedding_multiplier: 12
  attention_multiplier: 0.0078125
  residual_multiplier: 0.22
  logits_scaling: 16
  rope_theta: 10000000
data:
  tokenizer: ibm-granite/granite-3.3-8b-instruct
