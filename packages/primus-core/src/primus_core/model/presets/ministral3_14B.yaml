model:
  preset: ministral3_8B
  num_layers: 40
  hidden_size: 5120
  ffn_hidden_size: 16384
  rope_theta: 1000000000
data:
  tokenizer: mistralai/Ministral-3-14B-Base-2512
