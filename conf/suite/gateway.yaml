_target_: evaluators.studies.gateway.GatewaySuite
