model:
  preset: gemma4_31B
  num_layers: 30
  hidden_size: 2816
  ffn_hidden_size: 2112
  num_heads: 16
  num_kv_heads: 8
  global_attention: {num_kv_heads: 2}
  moe: {experts: 128, top_k: 8, ffn_hidden_size: 704, shared_ffn_hidden_size: 2112, branch_norms: true}
data:
  tokenizer: google/gemma-4-26B-A4B
