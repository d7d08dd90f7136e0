sampler: optuna
