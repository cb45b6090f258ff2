model:
  preset: llama3.1_70B
data:
  tokenizer: meta-llama/Llama-3.3-70B-Instruct
