# Name it after an example: `extends: [llama3.1_8B.yaml, hardware/mi300x.yaml]`. It has not been run on this card.
# ROCm's and AINIC's own variables are defaults already. With 192 GB, most examples fit on fewer stages:
# `primus project search FILE --hardware mi300x` finds the layout.
launch: {processes: 8}
env:
  PRIMUS_HIPBLASLT_TUNING: 1  # slow first steps, once for each model
