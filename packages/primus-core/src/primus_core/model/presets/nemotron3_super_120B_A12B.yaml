model:
  preset: nemotron3_nano_30B_A3B
  num_layers: 88
  hidden_size: 4096
  mamba: {heads: 128}
  moe: {experts: 512, top_k: 22, ffn_hidden_size: 2688, shared_ffn_hidden_size: 5376, latent_size: 1024, scale: 5}
  mixers: [
    mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope,
    moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, moe,
    mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba,
    moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, moe, mamba,
    nope, moe, mamba, moe, mamba, moe, mamba, moe, mamba, nope, moe, mamba, moe
  ]
data:
  tokenizer: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
