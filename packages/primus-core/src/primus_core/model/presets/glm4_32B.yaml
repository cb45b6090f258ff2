model:
  preset: glm4_9B
  num_layers: 61
  hidden_size: 6144
  ffn_hidden_size: 23040
  num_heads: 48
  qkv_bias: false
data:
  tokenizer: zai-org/GLM-4-32B-0414
