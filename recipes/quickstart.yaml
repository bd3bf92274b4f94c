# A first adapter from built-in synthetic data, in minutes on two CPU cores.
model: smollm2-135m
target: json
data:
  path: [synth:toolbench:320, synth:traces:120]
trainer:
  per_device_train_batch_size: 4
  num_train_epochs: 1
  learning_rate: 6.0e-4
  logging_steps: 10
eval:
  categories: [simple_python]
  limit: 80
  final: false
