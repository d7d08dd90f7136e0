# Gives repeats only to the candidates that could still be best.
adaptive: true
