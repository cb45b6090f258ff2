model:
  num_layers: 27
  hidden_size: 2048
  ffn_hidden_size: 10944
  num_heads: 16
  head_dim: 128
  vocab_size: 102400
  max_positions: 163840
  norm_eps: 1e-6
  rope_scaling: {type: yarn, factor: 40, original_positions: 4096, mscale: 0.707}
  latent_attention: {kv_rank: 512}
  moe:
    experts: 64
    top_k: 6
    ffn_hidden_size: 1408
    shared_ffn_hidden_size: 2816
    dense_layers: 1
    normalize: false
data:
  tokenizer: deepseek-ai/DeepSeek-V2-Lite
