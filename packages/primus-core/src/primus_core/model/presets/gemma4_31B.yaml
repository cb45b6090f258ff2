model:
  num_layers: 60
  hidden_size: 5376
  ffn_hidden_size: 21504
  num_heads: 32
  num_kv_heads: 16
  head_dim: 256
  vocab_size: 262144
  max_positions: 262144
  tie_embeddings: true
  scale_embeddings: true
  activation: geglu
  post_norms: true
  norm_eps: 1e-6
  layer_scalars: true
  qk_norm: true
  value_norm: true
  attention_multiplier: 1
  logit_softcap: 30
  mixers: [sliding, sliding, sliding, sliding, sliding, attention]
  window: 1024
  rope_theta: 1000000
  sliding_rope_theta: 10000
  global_attention: {head_dim: 512, num_kv_heads: 4, rotated_share: 0.25, keys_as_values: true}
data:
  tokenizer: google/gemma-4-31B
