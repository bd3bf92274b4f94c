# Your own traces on a model that already calls tools, keeping what it can do. Pass data.path.
# A held-out tenth is played as whole tasks, and chooses the epoch.
model: granite-4.0-350m
target: auto
data:
  path: data/my_traces.jsonl
  validation: 0.1
  replay: 0.5
eval:
  tasks: validation
trainer:
  learning_rate: 1.5e-4
  num_train_epochs: 1
  per_device_train_batch_size: 8
