# GLM-4.6 and 4.7 have the same shape.
model:
  preset: glm4.5_air
  num_layers: 92
  hidden_size: 5120
  ffn_hidden_size: 12288
  qk_norm: true
  moe: {experts: 160, ffn_hidden_size: 1536, shared_ffn_hidden_size: 1536, dense_layers: 3, scale: 2.5}
data:
  tokenizer: zai-org/GLM-4.5
