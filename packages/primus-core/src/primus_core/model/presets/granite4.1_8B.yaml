model:
  preset: granite3.3_8B
  vocab_size: 100352
data:
  tokenizer: ibm-granite/granite-4.1-8b
