model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 11008
  num_heads: 32
  vocab_size: 32000
  max_positions: 4096
data:
  tokenizer: meta-llama/Llama-2-7b-hf
