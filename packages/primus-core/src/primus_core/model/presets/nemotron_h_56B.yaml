model:
  preset: nemotron_h_8B
  num_layers: 118
  hidden_size: 8192
  ffn_hidden_size: 32768
  num_heads: 64
  mamba: {heads: 256, state_dim: 256}
  mixers: [
    mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp,
    mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba,
    mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba,
    nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp,
    mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope,
    mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp,
    mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp
  ]
data:
  tokenizer: nvidia/Nemotron-H-56B-Base-8K
