model:
  preset: gemma3_4B
  num_layers: 48
  hidden_size: 3840
  ffn_hidden_size: 15360
  num_heads: 16
  num_kv_heads: 8
data:
  tokenizer: google/gemma-3-12b-pt
