# Your own tools, from an OpenAI-format file, scored on a held-out tenth of it. Pass data.path.
data:
  path: data/my_traces.jsonl
  validation: 0.1
trainer:
  num_train_epochs: 3
  per_device_train_batch_size: 8
