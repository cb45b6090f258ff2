model:
  preset: ministral3_8B
  num_layers: 26
  hidden_size: 3072
  ffn_hidden_size: 9216
  tie_embeddings: true
data:
  tokenizer: mistralai/Ministral-3-3B-Base-2512
