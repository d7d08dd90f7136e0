_target_: evaluators.suites.gateway.GatewaySuite
