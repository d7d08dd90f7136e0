"""Small logs, as Inspect and lm-eval write them."""

import json
import zipfile

TIME = "2026-01-02T03-04-05.678"


def inspect_log(path, values, model="vllm/base", task="evals/quiz", headline=None, epochs=1, task_args=None, **header):
    """A log with a sample for each value. "error" is a sample that failed."""
    samples = []
    for place, value in enumerate(values):
        number, epoch = divmod(place, epochs)
        sample = {"id": number, "epoch": epoch + 1, "input": f"Q{number}", "metadata": {"Odd": number % 2}}
        if value == "error":
            sample |= {"scores": {}, "error": "boom"}
        else:
            sample["scores"] = {"match": {"value": value}}
        samples.append(sample)
    reported = [{"name": "match", "scorer": "match", "metrics": {"m": {"name": "rate", "value": headline}}}]
    header = {
        "version": 2,
        "status": "success",
        "eval": {"task": task, "model": model, "task_args": task_args},
        "results": {"total_samples": len(values), "scores": reported},
    } | header
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps(header | {"samples": samples}))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("summaries.json", json.dumps(header.pop("samples", samples)))
            archive.writestr("header.json", json.dumps(header))
    return path


def lm_eval_log(folder, model, values, prompt="p", order=1):
    """A task under two filters. The flexible one always matches."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [
        {"doc_id": n, "doc": {}, "filter": name, "metrics": ["em", "f1"], "doc_hash": f"{n}", "prompt_hash": prompt}
        | {"em": value if name == "strict" else 1, "f1": [0, 1]}
        for name in ("strict", "flexible")
        for n, value in list(enumerate(values))[::order]
    ]
    (folder / f"samples_my_sums_{TIME}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    figures = {"em,strict": sum(values) / len(values), "em,flexible": 1.0}
    results = {
        "results": {"my_sums": figures},
        "model_name": model,
        "n-samples": {"my_sums": {"effective": len(values)}},
    }
    (folder / f"results_{TIME}.json").write_text(json.dumps(results))
    return folder
