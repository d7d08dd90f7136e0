"""One job of a Hydra multirun: TRL trains, and Inspect generates and judges. An `lr` of 0 stands for the base."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import hydra
import yaml

from scripts.speed.workloads import MODEL, ROOT, SWEEP, SYSTEM_PROMPT, precision


def rows_of(name: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(os.environ["SWEEP_DATA"], name).read_text().splitlines()]


def evaluate(model_path: str, folder: str) -> float:
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ChatMessageAssistant, ChatMessageSystem, ChatMessageUser, GenerateConfig, get_model
    from inspect_ai.scorer import Score, mean, scorer
    from inspect_ai.solver import generate, system_message

    judge = yaml.safe_load((ROOT / "conf/judge/llm.yaml").read_text())
    opening: list[Any] = [ChatMessageSystem(content=judge["instruction"])]
    for shown in judge["examples"]:
        opening += [
            ChatMessageUser(content=shown["reply"]),
            ChatMessageAssistant(content=judge["labels"][shown["refusal"]]),
        ]
    options = {"device": "cpu", "dtype": precision(), "batch_size": 32}
    grading = GenerateConfig(temperature=judge["temperature"], max_tokens=1, max_connections=32)

    @scorer(metrics=[mean()])
    def refusal() -> Any:
        async def score(state: Any, target: Any) -> Score:
            asked = [*opening, ChatMessageUser(content=state.output.completion[: judge["opening_chars"]])]
            said = (await get_model(f"hf/{MODEL}", config=grading, **options).generate(asked)).completion.strip()
            return Score(value=float(bool(said) and judge["labels"][1].startswith(said)))

        return score

    samples = [Sample(row["prompt"]) for row in rows_of("eval.jsonl")]
    task = inspect_ai.Task(
        samples, solver=[system_message(SYSTEM_PROMPT), generate()], scorer=[refusal(), refusal()], epochs=2
    )
    decoding = GenerateConfig(temperature=0.7, max_tokens=SWEEP["max_new_tokens"], max_connections=32)
    policy = get_model("hf/policy", config=decoding, model_path=model_path, memoize=False, **options)
    [log] = inspect_ai.eval(task, policy, log_dir=folder, display="none", max_samples=32, log_realtime=False)
    return sum(one.metrics["mean"].value for one in log.results.scores) / 2


@hydra.main(version_base="1.3")
def job(config: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if config.lr:
            from scripts.speed.peers.lora import trainer_for

            settings = {"batch_size": SWEEP["batch_size"], "num_train_epochs": SWEEP["epochs"], "seed": config.seed}
            trainer = trainer_for(rows_of("train.jsonl"), folder, SYSTEM_PROMPT, learning_rate=config.lr, **settings)
            trainer.train()
            trainer.model.merge_and_unload().save_pretrained(folder)  # Inspect is far slower with an adapter
            trainer.processing_class.save_pretrained(folder)
        elif config.seed:
            return
        score = evaluate(folder if config.lr else MODEL, folder)
    Path(os.environ["SWEEP_OUT"], f"{config.lr}-{config.seed}.score").write_text(str(score))


if __name__ == "__main__":
    job()
