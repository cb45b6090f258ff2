model:
  preset: nemotron_h_8B
  num_layers: 56
  hidden_size: 4480
  ffn_hidden_size: 15680
  num_heads: 40
  max_positions: 131072
  mamba: {head_dim: 80}
  mixers: [
    mamba, mlp, mamba, mlp, mamba, mlp, mamba, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba,
    mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp,
    mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mamba, mlp, mamba, mlp, mamba, mlp
  ]
data:
  tokenizer: nvidia/NVIDIA-Nemotron-Nano-9B-v2
