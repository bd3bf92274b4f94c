# The default run on your own traces, with its validation split also played as whole tasks. Pass data.path.
data:
  path: data/my_traces.jsonl
eval:
  tasks: validation
