"""Bare vLLM, on the requests that our actor gets."""

import json
import sys
import time
from pathlib import Path

from scripts.speed.workloads import MODEL, answer, precision, user

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    prompts = [json.loads(line)["prompt"] for line in Path(sys.argv[2], "eval.jsonl").read_text().splitlines()]
    options = {"enforce_eager": True, "enable_chunked_prefill": False, "max_model_len": 1024}
    engine = LLM(MODEL, dtype=precision(), generation_config="vllm", **options)
    began = time.perf_counter()
    outputs = engine.chat(list(map(user, prompts)), SamplingParams(temperature=0, max_tokens=32), use_tqdm=False)
    replies = [output.outputs[0] for output in outputs]
    seconds, amount = time.perf_counter() - began, sum(len(one.token_ids) for one in replies)
    answer(seconds=seconds, amount=amount, replies=[one.text for one in replies])
