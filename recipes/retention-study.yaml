# What the default run does against forgetting, beside the simpler ways. Run it with `tooltune study`.
data:
  path: data/train.jsonl
eval:
  split: dev
  limit: null
study:
  arms:
    base: {train: false}
    plain: {data: {replay: 0}}
    own-replies: {data: {replay: 0.5}}
    kl: {kl: {margin_weight: 0, null_space: 0, calibrate: false}}
    margin: {kl: {null_space: 0, calibrate: false}}
    null-space: {kl: {calibrate: false}}
    default: {}
  scorings:
    job: {path: data/validation.jsonl}
    general: {categories: [python, irrelevance]}
  findings:
    default-learns: {better: default/job, than: base/job}
    retention-costs-learning: {better: plain/job, than: default/job}
    plain-tuning-forgets: {better: base/general, than: plain/general}
    default-beats-own-replies: {better: default/general, than: own-replies/general}
    margin-keeps-restraint: {better: margin/general, than: kl/general, categories: [irrelevance]}
    null-space-keeps-restraint: {better: null-space/general, than: margin/general, categories: [irrelevance]}
    calibration-keeps-restraint: {better: default/general, than: null-space/general, categories: [irrelevance]}
