# json against hybrid targets, free and guided, on BFCL V2. Run it with `tooltune study`.
model: smollm2-135m-base
target: json
data:
  path:
    - {path: data/toolbench/answer, license: Apache-2.0}
    - synth:toolbench:300
trainer:
  num_train_epochs: 1
  per_device_train_batch_size: 4
  learning_rate: 1.0e-3
  logging_steps: 10
eval:
  bfcl_dir: data/bfcl-v2
  categories: [simple, java, javascript]
  split: all
  limit: 50
  max_new_tokens: 160
study:
  arms:
    base: {train: false}
    few-shot: {train: false, eval: {shots: 2, shots_path: "synth:toolbench:2"}}
    json: {target: {name: json}}
    hybrid: {target: {name: hybrid}}
    remedy:
      target: {name: hybrid}
      data: {filters: {repeated_calls: true, error_results: true, ungrounded_numbers: true}}
      add_data: ["synth:python:60"]
  scorings:
    free: {}
    guided: {guided: json}
  # The first five are what Preferred Networks found with PLaMo-1B. They proposed the remedy, and did not run it.
  findings:
    tuning-helps: {better: json/free, than: base/guided, categories: [simple, java, javascript]}
    guidance-hurts-json: {better: json/free, than: json/guided}
    hybrid-wins-elsewhere: {better: hybrid/guided, than: base/guided, categories: [java, javascript]}
    hybrid-loses-python: {better: base/guided, than: hybrid/guided, categories: [simple]}
    guidance-helps-hybrid: {better: hybrid/guided, than: hybrid/free}
    remedy-helps: {better: remedy/guided, than: hybrid/guided, categories: [simple]}
    tuning-beats-examples: {better: json/free, than: few-shot/guided}
