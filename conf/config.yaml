# Every key and its default is in tooltune/config.py; `tooltune train --cfg job` prints them all.
# The groups state only what differs.
defaults:
  - tooltune_defaults
  - model: null
  - data: default
  - target: null
  - lora: default
  - trainer: default
  - eval: bfcl
  - tracker: none
  - _self_
  - tooltune_recipe@_global_: chosen
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# tooltune makes the run folders itself.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
