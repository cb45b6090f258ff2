model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 11008
  num_heads: 32
  vocab_size: 100352
  qk_norm_across_heads: true
  pre_norms: false
  post_norms: true
  norm_eps: 1e-6
  rope_theta: 500000
data:
  tokenizer: allenai/OLMo-2-1124-7B
