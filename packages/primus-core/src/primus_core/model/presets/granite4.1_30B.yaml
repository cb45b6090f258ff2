model:
  preset: granite4.1_8B
  num_layers: 64
  ffn_hidden_size: 32768
  residual_multiplier: 0.175
  rope_theta: 50000000
data:
  tokenizer: ibm-granite/granite-4.1-30b
