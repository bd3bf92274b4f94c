# A first adapter from built-in synthetic data, in minutes on two CPU cores.
data:
  path: [synth:toolbench:320, synth:traces:120]
trainer:
  num_train_epochs: 1
  learning_rate: 6.0e-4
  logging_steps: 10
eval:
  categories: [simple_python]
  limit: 80
  final: false
