model:
  num_layers: 26
  hidden_size: 2304
  ffn_hidden_size: 9216
  num_heads: 8
  num_kv_heads: 4
  head_dim: 256
  vocab_size: 256000
  max_positions: 8192
  tie_embeddings: true
  scale_embeddings: true
  activation: geglu
  post_norms: true
  norm_eps: 1e-6
  zero_centered_norms: true
  mixers: [sliding, attention]
  window: 4096
  attention_softcap: 50
  logit_softcap: 30
data:
  tokenizer: google/gemma-2-2b
