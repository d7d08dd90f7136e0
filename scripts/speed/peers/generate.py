"""transformers' `generate`, with the adapter merged and prompts sorted by length."""

import os
import sys
import time

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.speed.workloads import GENERATE, MODEL, answer, dolly, precision, user

BATCH = int(os.environ.get("GENERATE_BATCH", 64))

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=precision())
    network = PeftModel.from_pretrained(base, f"{sys.argv[2]}/adapter").merge_and_unload().eval()
    prompts = [row["prompt"] for row in dolly(GENERATE["prompts"])]
    began, replies, amount = time.perf_counter(), {}, 0
    by_length = sorted(prompts, key=lambda prompt: len(tokenizer.encode(prompt)))
    for batch in (by_length[start : start + BATCH] for start in range(0, len(prompts), BATCH)):
        inputs = tokenizer.apply_chat_template(
            list(map(user, batch)), add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = network.generate(**inputs, do_sample=False, max_new_tokens=GENERATE["max_new_tokens"])
        for prompt, new in zip(batch, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            amount += new.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in new else len(new)
            replies[prompt] = tokenizer.decode(new, skip_special_tokens=True)
    answer(seconds=time.perf_counter() - began, amount=amount, replies=[replies[prompt] for prompt in prompts])
