model:
  preset: gemma4_E4B
  num_layers: 35
  hidden_size: 1536
  ffn_hidden_size: 6144
  num_kv_heads: 1
  mixers: [sliding, sliding, sliding, sliding, attention]
  kv_shared_layers: 20
  double_wide_mlp: true
  global_attention: {num_kv_heads: 1}
data:
  tokenizer: google/gemma-4-E2B
