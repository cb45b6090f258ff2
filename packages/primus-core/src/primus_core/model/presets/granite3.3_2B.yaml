model:
  preset: granite3.3_8B
  hidden_size: 2048
  ffn_hidden_size: 8192
  attention_multiplier: 0.015625
  logits_scaling: 8
data:
  tokenizer: ibm-granite/granite-3.3-2b-instruct
