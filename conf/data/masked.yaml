# The shares of Hammer's released recipe.
augment:
  mask: 0.67
  no_call: 0.125
  shuffle_tools: true
