# A 7B model in 4 bits on one GPU, in its own tool format.
model:
  name: Qwen/Qwen2.5-7B-Instruct
  bits: 4
target: native
trainer: gpu
data:
  path: Salesforce/xlam-function-calling-60k
  augment:
    mask: 0.67
    no_call: 0.125
