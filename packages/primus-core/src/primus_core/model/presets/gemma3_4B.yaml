model:
  preset: gemma3_1B
  num_layers: 34
  hidden_size: 2560
  ffn_hidden_size: 10240
  num_heads: 8
  num_kv_heads: 4
  vocab_size: 262208
  max_positions: 131072
  window: 1024
  rope_scaling: {type: linear, factor: 8}
data:
  tokenizer: google/gemma-3-4b-pt
