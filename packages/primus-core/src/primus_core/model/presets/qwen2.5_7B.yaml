model:
  num_layers: 28
  hidden_size: 3584
  ffn_hidden_size: 18944
  num_heads: 28
  num_kv_heads: 4
  vocab_size: 152064
  max_positions: 131072
  qkv_bias: true
  norm_eps: 1e-6
  rope_theta: 1000000
data:
  tokenizer: Qwen/Qwen2.5-7B
