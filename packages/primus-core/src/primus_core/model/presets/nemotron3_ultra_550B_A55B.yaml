model:
  preset: nemotron3_super_120B_A12B
  num_layers: 108
  hidden_size: 8192
  num_heads: 64
  mamba: {heads: 256}
  moe: {ffn_hidden_size: 5120, shared_ffn_hidden_size: 10240, latent_size: 2048}
  mixers: [
    mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba,
    moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe,
    mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba,
    moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe,
    mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba,
    moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe
  ]
data:
  tokenizer: nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16
