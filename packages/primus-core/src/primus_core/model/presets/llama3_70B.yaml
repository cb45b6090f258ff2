model:
  preset: llama3_8B
  num_layers: 80
  hidden_size: 8192
  ffn_hidden_size: 28672
  num_heads: 64
data:
  tokenizer: meta-llama/Meta-Llama-3-70B
