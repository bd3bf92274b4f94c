# The full ToolBench release with pure-JSON targets, on one GPU.
model: qwen3-1.7b
target: json
trainer: gpu
data:
  path:
    - {path: data/toolllama_G123_dfs_train.json, license: Apache-2.0}
  augment:
    no_call: 0.1  # ToolBench never declines to call.
