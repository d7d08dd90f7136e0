_target_: evaluators.sae.measures.Recovery
