model:
  preset: lfm2_1.2B
  hidden_size: 1024
  ffn_hidden_size: 4608
  num_heads: 16
data:
  tokenizer: LiquidAI/LFM2-350M
