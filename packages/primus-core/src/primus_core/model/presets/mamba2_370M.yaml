model:
  preset: mamba2_130M
  num_layers: 48
  hidden_size: 1024
data:
  tokenizer: EleutherAI/gpt-neox-20b
