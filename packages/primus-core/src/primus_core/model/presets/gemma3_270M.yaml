model:
  preset: gemma3_1B
  num_layers: 18
  hidden_size: 640
  ffn_hidden_size: 2048
data:
  tokenizer: google/gemma-3-270m
