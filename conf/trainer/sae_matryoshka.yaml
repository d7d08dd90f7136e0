_target_: trainers.sae.MatryoshkaSae
