model:
  preset: lfm2_1.2B
  num_layers: 24
  ffn_hidden_size: 7168
  moe: {experts: 32, top_k: 4, ffn_hidden_size: 1792, dense_layers: 2, score: sigmoid, expert_bias: true}
  mixers: [
    short_conv, short_conv, attention, short_conv, short_conv, short_conv, attention, short_conv, short_conv,
    short_conv, attention, short_conv, short_conv, short_conv, attention, short_conv, short_conv, short_conv,
    attention
  ]
data:
  tokenizer: LiquidAI/LFM2-8B-A1B
