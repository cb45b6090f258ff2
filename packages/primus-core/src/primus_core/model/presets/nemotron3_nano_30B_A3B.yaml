model:
  preset: nemotron_h_8B
  num_layers: 52
  hidden_size: 2688
  ffn_hidden_size: 0
  num_kv_heads: 2
  max_positions: 262144
  mamba: {heads: 64}
  moe:
    experts: 128
    top_k: 6
    ffn_hidden_size: 1856
    shared_ffn_hidden_size: 3712
    score: sigmoid
    expert_bias: true
    scale: 2.5
    balance_loss: 1e-4
  mixers: [
    mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba,
    moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, nope, moe,
    mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe
  ]
data:
  tokenizer: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
