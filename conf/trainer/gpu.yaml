learning_rate: 2.0e-4
per_device_train_batch_size: 16
max_length: 8192
save_steps: 500
