model:
  preset: gpt_oss_20B
  num_layers: 36
  moe: {experts: 128}
data:
  tokenizer: openai/gpt-oss-120b
