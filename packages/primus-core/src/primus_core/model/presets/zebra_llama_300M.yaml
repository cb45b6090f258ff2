model:
  preset: zebra_llama_1B
  num_layers: 12
  hidden_size: 1024
  ffn_hidden_size: 4096
  num_heads: 16
  norm_eps: 1e-6
  latent_attention: {q_rank: 672, kv_rank: 64}
