_target_: evaluators.sae.measures.Fit
