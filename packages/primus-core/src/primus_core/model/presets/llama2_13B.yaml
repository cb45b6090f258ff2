model:
  preset: llama2_7B
  num_layers: 40
  hidden_size: 5120
  ffn_hidden_size: 13824
  num_heads: 40
data:
  tokenizer: meta-llama/Llama-2-13b-hf
