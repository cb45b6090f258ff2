model:
  preset: llama3.2_1B
  num_layers: 28
  hidden_size: 3072
  ffn_hidden_size: 8192
  num_heads: 24
data:
  tokenizer: meta-llama/Llama-3.2-3B
