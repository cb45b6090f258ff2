model:
  preset: qwen2.5_7B
  num_layers: 48
  hidden_size: 5120
  ffn_hidden_size: 13824
  num_heads: 40
  num_kv_heads: 8
  norm_eps: 1e-5
data:
  tokenizer: Qwen/Qwen2.5-14B
