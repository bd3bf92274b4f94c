# Arithmetic through `add` and `multiply`, where each call needs earlier results.
model: smollm2-135m
target: hybrid
eval: none
data:
  path: synth:calculator:440
trainer:
  per_device_train_batch_size: 4
  num_train_epochs: 1
  learning_rate: 1.0e-3
  logging_steps: 10
