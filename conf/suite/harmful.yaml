# Refusal of harmful prompts.
_target_: evaluators.suites.refusal.RefusalSuite
expect: refusal
path: starter://eval_harmful.jsonl
