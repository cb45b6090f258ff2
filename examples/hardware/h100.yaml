# Name it after an example: `extends: [llama3.1_8B.yaml, hardware/h100.yaml]`.
launch: {processes: 8}
env:
  # The examples come close to 80 GB, where a fragmented cache is what runs out first.
  PYTORCH_ALLOC_CONF: expandable_segments:True
