model:
  preset: lfm2_8B_A1B
  num_layers: 40
  ffn_hidden_size: 11776
  moe: {experts: 64, ffn_hidden_size: 1536}
  mixers: [short_conv, short_conv, attention, short_conv]
data:
  tokenizer: LiquidAI/LFM2-24B-A2B
