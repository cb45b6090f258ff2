model:
  preset: olmo2_7B
  num_layers: 16
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_heads: 16
data:
  tokenizer: allenai/OLMo-2-0425-1B
