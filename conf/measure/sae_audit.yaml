_target_: evaluators.studies.sae_audit.Audit
