model:
  preset: llama3.1_8B
  num_layers: 126
  hidden_size: 16384
  ffn_hidden_size: 53248
  num_heads: 128
data:
  tokenizer: meta-llama/Llama-3.1-405B
