model:
  num_layers: 48
  hidden_size: 5120
  ffn_hidden_size: 16384
  num_heads: 40
  num_kv_heads: 8
  head_dim: 128
  vocab_size: 202048
  max_positions: 262144
  mixers: [chunked, chunked, chunked, unrotated]
  window: 8192
  qk_l2_norm: true
  rope_theta: 500000
  rope_adjacent: true
  rope_scaling: {type: llama3, factor: 16, high_freq_factor: 1}
  moe:
    experts: 16
    top_k: 1
    ffn_hidden_size: 8192
    shared_ffn_hidden_size: 8192
    score: sigmoid
    normalize: false
    weigh_inputs: true
data:
  tokenizer: meta-llama/Llama-4-Scout-17B-16E
