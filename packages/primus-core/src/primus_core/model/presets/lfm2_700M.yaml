model:
  preset: lfm2_1.2B
  hidden_size: 1536
  ffn_hidden_size: 6912
  num_heads: 24
data:
  tokenizer: LiquidAI/LFM2-700M
