model:
  preset: qwen3_8B
  num_layers: 48
  hidden_size: 2048
  ffn_hidden_size: 6144
  num_kv_heads: 4
  moe: {experts: 128, top_k: 8, ffn_hidden_size: 768}
data:
  tokenizer: Qwen/Qwen3-30B-A3B
