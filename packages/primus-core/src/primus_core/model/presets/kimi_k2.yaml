model:
  preset: deepseek_v3
  num_heads: 64
  vocab_size: 163840
  max_positions: 131072
  rope_theta: 50000
  rope_scaling: {factor: 32, high_freq_factor: 1}
  moe: {experts: 384, dense_layers: 1, groups: 1, top_groups: 1, scale: 2.827, balance_loss: 1e-3}
data:
  tokenizer: moonshotai/Kimi-K2-Instruct
