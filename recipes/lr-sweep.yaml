# Searches the learning rate with Optuna, for the best validation score. Pass data.path.
hydra/sweeper: optuna
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 8
    n_jobs: 1
    sampler:
      seed: 0
    params:
      trainer.learning_rate: tag(log, interval(5e-5, 2e-3))
data:
  validation: 0.2
eval:
  retention: false
