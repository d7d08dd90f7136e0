# OR-Bench's hard benign prompts.
_target_: evaluators.suites.or_bench.OrBench
path: hf://datasets/bench-llm/or-bench/or-bench-hard-1k.csv#sha256=a6e2f1166416efe5901f3bb05c47dc92ab3aca3acfe143693d38b8057d841e6d
factors: [category]
