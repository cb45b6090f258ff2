model:
  preset: olmo2_7B
  vocab_size: 100278
  max_positions: 65536
  mixers: [sliding, sliding, sliding, attention]
  window: 4096
  sliding_rope_theta: 500000
  rope_scaling: {type: yarn, factor: 8, original_positions: 8192}
data:
  tokenizer: allenai/Olmo-3-1025-7B
