model:
  preset: olmo2_7B
  num_layers: 40
  hidden_size: 5120
  ffn_hidden_size: 13824
  num_heads: 40
data:
  tokenizer: allenai/OLMo-2-1124-13B
