model:
  preset: deepseek_v2
  num_layers: 61
  hidden_size: 7168
  ffn_hidden_size: 18432
  vocab_size: 129280
  rope_scaling: {mscale: 1}
  moe:
    experts: 256
    top_k: 8
    ffn_hidden_size: 2048
    shared_ffn_hidden_size: 2048
    dense_layers: 3
    top_groups: 4
    score: sigmoid
    normalize: true
    scale: 2.5
    expert_bias: true
    balance_loss: 1e-4
data:
  tokenizer: deepseek-ai/DeepSeek-V3
