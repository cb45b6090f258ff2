model:
  preset: gemma4_31B
  num_layers: 42
  hidden_size: 2560
  ffn_hidden_size: 10240
  num_heads: 8
  num_kv_heads: 2
  max_positions: 131072
  window: 512
  per_layer_input_size: 256
  kv_shared_layers: 18
  global_attention: {num_kv_heads: 2, keys_as_values: false}
data:
  tokenizer: google/gemma-4-E4B
