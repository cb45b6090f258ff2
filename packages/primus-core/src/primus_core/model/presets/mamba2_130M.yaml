model:
  num_layers: 24
  hidden_size: 768
  ffn_hidden_size: 0
  num_heads: 1
  vocab_size: 50288
  tie_embeddings: true
  mixers: [mamba]
data:
  tokenizer: EleutherAI/gpt-neox-20b
