_target_: trainers.sae.architectures.MatryoshkaSae
