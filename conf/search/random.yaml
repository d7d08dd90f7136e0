# Samples the grid at random.
sampler: random
