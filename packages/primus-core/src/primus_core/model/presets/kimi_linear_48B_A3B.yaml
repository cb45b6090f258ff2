model:
  num_layers: 27
  hidden_size: 2304
  ffn_hidden_size: 9216
  num_heads: 32
  head_dim: 128
  vocab_size: 163840
  max_positions: 1048576
  kda: {heads: 32, key_dim: 128, value_dim: 128}
  latent_attention: {kv_rank: 512, rope_dim: 64, value_dim: 128}
  moe:
    experts: 256
    top_k: 8
    ffn_hidden_size: 1024
    shared_ffn_hidden_size: 1024
    dense_layers: 1
    score: sigmoid
    expert_bias: true
    scale: 2.446
    balance_loss: 1e-4
  mixers: [
    kda, kda, kda, nope, kda, kda, kda, nope, kda, kda, kda, nope, kda, kda, kda, nope, kda, kda, kda, nope,
    kda, kda, kda, nope, kda, kda, nope
  ]
data:
  tokenizer: moonshotai/Kimi-Linear-48B-A3B-Instruct
