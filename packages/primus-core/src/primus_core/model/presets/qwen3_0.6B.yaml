model:
  preset: qwen3_8B
  num_layers: 28
  hidden_size: 1024
  ffn_hidden_size: 3072
  num_heads: 16
  tie_embeddings: true
data:
  tokenizer: Qwen/Qwen3-0.6B
