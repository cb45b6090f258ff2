model:
  num_layers: 24
  hidden_size: 2880
  ffn_hidden_size: 2880
  num_heads: 64
  num_kv_heads: 8
  head_dim: 64
  vocab_size: 201088
  max_positions: 131072
  mixers: [sliding, attention]
  window: 128
  qkv_bias: true
  output_bias: true
  attention_sinks: true
  rope_theta: 150000
  rope_scaling: {type: yarn, factor: 32, original_positions: 4096, truncate: false}
  moe: {experts: 32, top_k: 4, ffn_hidden_size: 2880, linear_bias: true, swiglu_limit: 7}
data:
  tokenizer: openai/gpt-oss-20b
