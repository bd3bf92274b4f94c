# A 7B model on eight GPUs, under `accelerate launch`.
model: qwen2.5-7b
target: native
data:
  path: Salesforce/xlam-function-calling-60k
  augment:
    mask: 0.67
    no_call: 0.125
trainer:
  learning_rate: 2.0e-4
  per_device_train_batch_size: 8
