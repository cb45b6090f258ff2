model:
  num_layers: 46
  hidden_size: 4096
  ffn_hidden_size: 10944
  num_heads: 96
  num_kv_heads: 8
  head_dim: 128
  vocab_size: 151552
  max_positions: 131072
  qkv_bias: true
  rope_theta: 1000000
  rope_fraction: 0.5
  moe:
    experts: 128
    top_k: 8
    ffn_hidden_size: 1408
    shared_ffn_hidden_size: 1408
    dense_layers: 1
    score: sigmoid
    expert_bias: true
    balance_loss: 1e-4
data:
  tokenizer: zai-org/GLM-4.5-Air
