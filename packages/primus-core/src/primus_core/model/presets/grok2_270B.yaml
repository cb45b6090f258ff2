# Without the attention temperature and the rotary scaling with which xAI's model serves long contexts.
model:
  preset: grok1_314B
  hidden_size: 8192
  num_heads: 64
  tie_embeddings: false
  logits_scaling: 2
  logit_softcap: 50
  rope_theta: 208533496
  moe: {ffn_hidden_size: 16384, shared_ffn_hidden_size: 32768, softcap: 30}
