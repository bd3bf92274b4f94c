# Arithmetic through `add` and `multiply`, where each call needs earlier results.
target: hybrid
eval: none
data:
  path: synth:calculator:440
trainer:
  num_train_epochs: 1
  learning_rate: 1.0e-3
  logging_steps: 10
