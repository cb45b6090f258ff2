model:
  num_layers: 32
  hidden_size: 3072
  ffn_hidden_size: 8192
  num_heads: 32
  vocab_size: 32064
  mixers: [sliding]
  window: 2047
data:
  tokenizer: microsoft/Phi-3-mini-4k-instruct
