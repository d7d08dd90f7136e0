# Streams if training, generation and judging can each hold a GPU, and otherwise runs in stages.
schedule: auto
