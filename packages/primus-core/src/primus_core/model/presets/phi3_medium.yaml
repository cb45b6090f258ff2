model:
  preset: phi3_mini
  num_layers: 40
  hidden_size: 5120
  ffn_hidden_size: 17920
  num_heads: 40
  num_kv_heads: 10
data:
  tokenizer: microsoft/Phi-3-medium-4k-instruct
