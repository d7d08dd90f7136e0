_target_: evaluators.sae.measures.Stability
