# DPO on the pairs that `tooltune sample --pairs` wrote. Pass model.adapter and data.path.
method: dpo
data:
  path: pairs.jsonl
trainer:
  # The SFT term keeps the chosen side likely, which the margin alone does not.
  loss_type: [sigmoid, sft]
  learning_rate: 1.0e-4
  num_train_epochs: 1
  per_device_train_batch_size: 8
