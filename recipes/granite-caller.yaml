# Tunes a model that already calls tools on real and synthetic traces, on two CPU cores.
model: granite-4.0-350m
target: auto
data:
  path:
    - synth:decisions:90
    - {path: data/xlam/xlam.jsonl, limit: 130, license: CC-BY-4.0}
    - {path: data/toolace, limit: 100, license: Apache-2.0}
    - {path: data/seal-tools, limit: 30, license: Apache-2.0}
  replay: 0.4
trainer:
  learning_rate: 1.5e-4
  num_train_epochs: 1
  per_device_train_batch_size: 8
  max_length: 560  # Short traces give more decisions for the same tokens.
  save_steps: 10
eval: none  # There is no later epoch to choose from.
