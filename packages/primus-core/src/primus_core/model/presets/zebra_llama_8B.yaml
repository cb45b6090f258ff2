model:
  preset: zebra_llama_3B
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_heads: 32
  latent_attention: {q_rank: 2048, kv_rank: 160}
