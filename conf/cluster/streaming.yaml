# Checkpoints go to engines while training goes on.
schedule: streaming
