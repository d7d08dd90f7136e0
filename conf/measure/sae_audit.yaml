_target_: evaluators.sae.audit.Audit
