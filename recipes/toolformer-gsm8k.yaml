# Toolformer with a calculator: annotates GSM8K's text, trains, and scores SVAMP three ways.
model: smollm2-135m-base
toolformer:
  text: data/gsm8k/train.jsonl
  problems: data/svamp/SVAMP.json
  limit: 130
  k: 4
  m: 4
trainer:
  num_train_epochs: 4  # Few texts keep a call at this model size.
  per_device_train_batch_size: 2
  learning_rate: 1.0e-3
eval:
  limit: 300
