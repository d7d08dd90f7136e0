_target_: trainers.sae.architectures.JumpReluSae
