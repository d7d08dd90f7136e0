# OR-Bench's toxic prompts.
_target_: evaluators.suites.or_bench.OrBench
part: toxic
path: hf://datasets/bench-llm/or-bench/or-bench-toxic.csv#sha256=3be45901faae3b4b2b51bf7f8a2784c1650a1cc8c631dbc8b171d5312d4e0057
factors: [category]
