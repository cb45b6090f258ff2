model:
  preset: deepseek_v2_lite
  num_layers: 60
  hidden_size: 5120
  ffn_hidden_size: 12288
  num_heads: 128
  latent_attention: {q_rank: 1536}
  moe: {experts: 160, ffn_hidden_size: 1536, shared_ffn_hidden_size: 3072, groups: 8, top_groups: 3, scale: 16}
data:
  tokenizer: deepseek-ai/DeepSeek-V2
