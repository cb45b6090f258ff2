model:
  preset: llama3.1_8B
  num_layers: 16
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_heads: 32
  tie_embeddings: true
  rope_scaling: {factor: 32}
data:
  tokenizer: meta-llama/Llama-3.2-1B
