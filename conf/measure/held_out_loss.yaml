_target_: evaluators.measures.held_out_loss.HeldOutLoss
