# Short trials of data mixes and LoRA settings for tiny-caller, on the dev split. Run it with `tooltune study`.
data:
  path: ["synth:traces:130", "data/xlam/xlam.jsonl@limit=80", "data/seal-tools@limit=30"]
  augment: {off_topic: 0.25}
lora: {r: 32, lora_alpha: 32}
trainer:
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
    mix: {}
    synthetic: {data: {path: ["synth:traces:310"]}}
    real: {data: {path: ["data/xlam/xlam.jsonl@limit=130", "data/seal-tools@limit=55"]}}
    hammer: {data: {augment: {mask: 0.67, no_call: 0.125, off_topic: 0.0}}}
    gentle: {lora: {r: 16}, trainer: {learning_rate: 4.0e-4}}
  findings:
    synthetic-helps: {better: mix, than: real}
    real-helps: {better: mix, than: synthetic}
    masking-helps: {better: hammer, than: mix}
    larger-steps-help: {better: mix, than: gentle}
