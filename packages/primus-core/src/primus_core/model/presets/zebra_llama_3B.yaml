model:
  preset: zebra_llama_1B
  num_layers: 28
  hidden_size: 3072
  num_heads: 24
  head_dim: 64
  latent_attention: {q_rank: 1536, rope_dim: 64, value_dim: 128}
  mamba: {head_dim: 128, state_dim: 128}
