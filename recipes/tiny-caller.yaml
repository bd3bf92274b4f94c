# Teaches a model that cannot call tools to do so, from real and synthetic traces, on two CPU cores.
model: smollm2-360m
target: json
data:
  path:
    - synth:decisions:740
    - synth:toolbench:160
    - {path: data/xlam/xlam.jsonl, limit: 600, license: CC-BY-4.0}
    - {path: data/seal-tools, limit: 220, license: Apache-2.0}
  augment:
    off_topic: 0.3
lora: {r: 64, lora_alpha: 96}
trainer:
  num_train_epochs: 1
  learning_rate: 7.0e-4
  max_steps: 225  # Of 275 in an epoch.
  warmup_steps: 14
  lr_scheduler_type: polynomial
  lr_scheduler_kwargs: {lr_end: 1.341e-4}
  per_device_train_batch_size: 8
  max_length: 640
  logging_steps: 10
  save_steps: 25
eval: none  # There is no later epoch to choose from.
