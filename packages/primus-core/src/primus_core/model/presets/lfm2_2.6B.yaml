model:
  preset: lfm2_1.2B
  num_layers: 30
  ffn_hidden_size: 10752
  mixers: [
    short_conv, short_conv, attention, short_conv, short_conv, attention, short_conv, short_conv, short_conv,
    attention, short_conv, short_conv, short_conv, attention, short_conv, short_conv, short_conv, attention,
    short_conv, short_conv, short_conv, attention
  ]
data:
  tokenizer: LiquidAI/LFM2-2.6B
