model:
  num_layers: 52
  hidden_size: 4096
  ffn_hidden_size: 21504
  num_heads: 32
  num_kv_heads: 8
  head_dim: 128
  vocab_size: 131072
  max_positions: 8192
  activation: relu2
  mamba: {heads: 128, head_dim: 64, state_dim: 128, groups: 8}
  mixers: [
    mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp,
    mamba, nope, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba,
    mlp, mamba, mlp, mamba, mlp, mamba, nope, mlp, mamba, mlp, mamba, mlp
  ]
data:
  tokenizer: nvidia/Nemotron-H-8B-Base-8K
