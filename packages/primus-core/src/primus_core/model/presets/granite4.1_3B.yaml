model:
  preset: granite4.1_8B
  hidden_size: 2560
  ffn_hidden_size: 8192
  num_heads: 40
  attention_multiplier: 0.015625
  logits_scaling: 10
data:
  tokenizer: ibm-granite/granite-4.1-3b
