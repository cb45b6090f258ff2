model:
  num_layers: 34
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_heads: 32
  num_kv_heads: 8
  head_dim: 128
  vocab_size: 131072
  max_positions: 262144
  rope_theta: 1000000
  rope_scaling: {type: yarn, factor: 16, original_positions: 16384, mscale: 0}
  attention_temperature: {scale: 0.1, span: 16384}
data:
  tokenizer: mistralai/Ministral-3-8B-Base-2512
