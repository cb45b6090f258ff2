model:
  num_layers: 40
  hidden_size: 2048
  ffn_hidden_size: 0
  num_heads: 16
  num_kv_heads: 2
  head_dim: 256
  vocab_size: 248320
  max_positions: 262144
  mixers: [delta_net, delta_net, delta_net, attention]
  qk_norm: true
  attention_gate: true
  norm_eps: 1e-6
  zero_centered_norms: true
  rope_theta: 10000000
  rope_fraction: 0.25
  rope_sections: [11, 11, 10]
  moe: {experts: 256, top_k: 8, ffn_hidden_size: 512, shared_ffn_hidden_size: 512, shared_gate: true}
data:
  tokenizer: Qwen/Qwen3.5-35B-A3B
