# Llama 3.2 1B with latent attention in every fourth layer and Mamba2 in the rest, as AMD pretrains it.
model:
  num_layers: 16
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_heads: 32
  head_dim: 32
  vocab_size: 128256
  max_positions: 131072
  tie_embeddings: true
  rope_theta: 500000
  mixers: [attention, mamba, mamba, mamba]
  latent_attention: {q_rank: 1344, kv_rank: 128, rope_dim: 32, value_dim: 64}
  mamba: {head_dim: 64, state_dim: 64, groups: 8}
data:
  tokenizer: meta-llama/Llama-3.2-1B
