"""The transformers engine at its defaults, a block of prompts at a time, as a sweep would ask."""

import sys
import time
from pathlib import Path

from evaluators.engines.transformers import TransformersEngine
from scripts.speed.workloads import GENERATE, MODEL, answer, dolly, precision, user
from sweeps.core import Adapter, Decoding, Model, Request, Workload
from sweeps.planning.units.blocks import CLUSTERS_PER_BLOCK

if __name__ == "__main__":
    engine = TransformersEngine().start(Model(name=MODEL, precision=precision()), Workload(1, 8))
    adapter, decoding = Adapter(Path(sys.argv[2], "adapter")), Decoding(max_new_tokens=GENERATE["max_new_tokens"])
    requests = [Request(user(row["prompt"]), seed) for seed, row in enumerate(dolly(GENERATE["prompts"]))]
    engine.generate([], decoding, adapter)  # loading is timed on neither side
    began, replies = time.perf_counter(), []
    for start in range(0, len(requests), CLUSTERS_PER_BLOCK):
        replies += engine.generate(requests[start : start + CLUSTERS_PER_BLOCK], decoding, adapter)
    seconds = time.perf_counter() - began
    answer(seconds=seconds, amount=sum(one.new_tokens for one in replies), replies=[one.text for one in replies])
