model:
  preset: grok1
  activation: geglu
  post_norms: true
  scale_embeddings: true
  attention_softcap: 30
  logits_scaling: 1.7320508075688772
  rope_theta: 10000
  moe: {normalize: false}
