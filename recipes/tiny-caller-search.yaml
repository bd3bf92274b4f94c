# Short trials of data mixes and LoRA settings for tiny-caller, on the dev split. Run it with `tooltune study`.
model: smollm2-135m
target: json
data:
  path: ["synth:traces:310"]
  augment: {off_topic: 0.25}
lora: {r: 32, lora_alpha: 32}
trainer:
  per_device_train_batch_size: 4
  num_train_epochs: 1
  learning_rate: 1.0e-3
  max_length: 640
  logging_steps: 10
eval:
  categories: [python, irrelevance]
  split: dev
  limit: null
  max_new_tokens: 256
study:
  # Each arm computes about as many tokens as the others.
  arms:
    synthetic: {}
    larger: {lora: {r: 64, lora_alpha: 96}}
    mix: {data: {path: ["synth:decisions:150", "data/xlam/xlam.jsonl@limit=70", "data/seal-tools@limit=20"]}}
    hammer: {data: {augment: {mask: 0.67, no_call: 0.125, off_topic: 0.0}}}
  findings:
    larger-helps: {better: larger, than: synthetic}
    real-data-helps: {better: mix, than: synthetic}
    masking-helps: {better: hammer, than: synthetic}
