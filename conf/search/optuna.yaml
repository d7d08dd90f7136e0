# Samples the grid with Optuna.
sampler: optuna
