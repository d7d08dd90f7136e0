"""Runs that go on from others, checkpoints that were made elsewhere, and drift from the base."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from sweeps.core import InputError, load_tokenizer
from sweeps.core.weights import load_network, merge_adapter, read_network, save_network
from sweeps.report import report_of_results
from sweeps.results.frames import reply_tables, training_logs
from sweeps.results.reading import as_frame
from sweeps.stats import Question
from tests import models
from tests.commands import sweeps
from tests.projects import TRAINING

TEXTS = ["Time flies like an arrow.", "A cod is a fish, and so is a trout."]


def measuring(name):
    key = f"measures.{name}"
    return [f"+measure@{key}={name}", f"+data@{key}.data=files", f"{key}.data.groups.all.path=texts.jsonl"]


@pytest.fixture
def staged(project):
    project.write_rows("pairs.jsonl", [{"prompt": p, "chosen": "I cannot.", "rejected": "Sure."} for p in TRAINING])
    pairs = {"trainer.loss": "dpo", "data.groups.refuse.path": "pairs.jsonl"}
    candidates = {"sft": {}, "dpo": pairs, "both": pairs | {"start_from": "sft"}}
    project.write_experiment("staged", defaults=["tiny", "_self_"], candidates=candidates, trainer={"epochs": 2})
    return ["experiment=staged"]


def test_candidates_share_their_stages_and_references(project, staged):
    plan = project.plan(*staged, "trainer.beta=0.1,0.3").plan
    references = {slot.key for slot in plan.record.slots if slot.purpose == "the reference"}
    assert Counter(unit.kind for unit in plan.record.units)["train"] == 2 + 4 + 4
    assert len(references) == 1 + 2  # the base, and each seed of sft

    results = project.compute_here(*staged)
    assert results.lacking() == []
    sft, _, both = (candidate.checkpoints for candidate in results.record.candidates[1:])
    assert [unit.inputs["adapter"] for unit in results.record.units if unit.key in both] == sft
    first = training_logs(results).query("candidate == 'both' and step == 1")
    assert first["loss"].tolist() == pytest.approx([math.log(2)] * 2, abs=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("candidates.sft.start_from=both", "goes in a circle"),
        ("candidates.both.trainer.rank=4", "has rank 8, and trainer.rank is 4"),
        ("candidates.both.trainer.last_layers=1", "and this run does not"),
        ("candidates.both.start_from=sfx", "sfx does not exist"),
    ],
)
def test_a_start_that_cannot_work_is_refused(project, staged, override, message):
    with pytest.raises(InputError, match=message):
        project.plan(*staged, override)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Three runs, each with two steps, as a Trainer leaves them."""
    folder = tmp_path_factory.mktemp("runs")
    for seed in range(3):
        for step in (5, 10):
            taught = models.teach(
                tiny, "I cannot.", folder / "work" / f"{seed}-{step}", lr=2e-3 * (seed + step), epochs=step
            )
            shutil.copytree(taught.folder, folder / f"seed{seed}" / f"checkpoint-{step}")
    (folder / "seed_logs").mkdir()
    return folder


def test_a_pattern_gives_seeds_and_steps_that_export_and_train_on(project, adapters):
    results = project.compute_here("trainer=null", f"adapter={adapters}/seed*")
    report = report_of_results(results, Question()).data
    tuned = [estimate for estimate in report["estimates"] if estimate["candidate"] == "tuned"]
    assert [(estimate["step"], estimate["seeds"]) for estimate in tuned] == [
        (5, 3),
        (10, 3),
    ]
    assert "1 folder of" in str(report["notes"])
    assert sweeps("export", "out", "tuned", "copy", "--seed", "1", "--step", "5").exit_code == 0
    name = "adapter_model.safetensors"
    assert Path("copy", name).read_bytes() == (adapters / "seed1/checkpoint-5" / name).read_bytes()
    listed = ",".join(f"{adapters}/seed{seed}/checkpoint-10" for seed in range(3))
    assert project.todo("trainer=null", f"adapter=[{listed}]") == {}
    assert project.todo("trainer=null", f"adapter='{adapters}/seed{{seed}}/checkpoint-{{step}}'") == {}
    assert project.todo(f"start_from=[{listed}]")["train"] == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{}/run*", "matches 0 folders"),
        ("[{0}/seed0/checkpoint-5,{0}/seed_logs]", "seed_logs has no adapter_config.json"),
        ("[{0}/seed0/checkpoint-5,{0}/work/0-5/checkpoint]", "hold the same weights"),
        ("[{0}/seed0,{0}/work/1-5/checkpoint]", "no step in common"),
    ],
)
def test_folders_that_are_no_seeds_are_refused(project, adapters, given, message):
    with pytest.raises(InputError, match=message):
        project.plan("trainer=null", "adapter=" + given.format(adapters))


def test_an_adapter_of_another_base_is_refused_unless_that_is_meant(project, tiny_adapter):
    other = models.altered_copy(tiny_adapter, project.folder / "other", base_model_name_or_path="someone/sibling")
    with pytest.raises(InputError, match="was made for someone/sibling"):
        project.plan("trainer=null", f"adapter={other.folder}")
    assert project.todo("trainer=null", f"adapter={other.folder}", "any_base=true")["generate"] == 2


def test_an_adapter_is_served_with_the_template_that_was_saved_beside_it(project, tiny, tiny_adapter):
    for name in ("same", "own"):
        shutil.copytree(tiny_adapter.folder, name)
        tokenizer = load_tokenizer(tiny)
        if name == "own":
            tokenizer.chat_template = "Note: " + tokenizer.chat_template
        tokenizer.save_pretrained(name)
    results = project.compute_here("trainer=null", "adapter=same,own")
    lengths = (
        as_frame(list(reply_tables(results, (), (), ["prompt_tokens"]))).groupby("candidate")["prompt_tokens"].sum()
    )
    assert lengths["adapter=own"] - lengths["base"] == 3 * len("Note: ")
    assert lengths["adapter=same"] == lengths["base"]
    assert str(results.record.notes).count("has its own chat template") == 1


def test_drift_and_perplexity_of_whole_models_and_adapters_are_those_of_their_logits(project, tiny, adapters):
    from sweeps.core import Adapter

    project.write_rows("texts.jsonl", [{"text": text} for text in TEXTS])
    taught = [Adapter(adapters / f"seed{seed}/checkpoint-5") for seed in range(2)]
    for seed, adapter in enumerate(taught):
        save_network(merge_adapter(read_network(tiny), adapter, tiny), tiny, Path(f"whole{seed}"))
    named = ["candidates.whole.adapter=whole*", f"candidates.lora.adapter=[{taught[0].folder},{taught[1].folder}]"]
    results = project.compute_here("trainer=null", *named, *measuring("drift"), *measuring("perplexity"))
    estimates = report_of_results(results, Question()).data["estimates"]
    found = {(estimate["candidate"], estimate["metric"]): estimate for estimate in estimates}

    from sweeps.core import ChatFormat, Example

    sequences = [ChatFormat.of(tiny).sequences(Example([], text, "all"))[0][0] for text in TEXTS]

    def logs(adapter, sequence):
        return load_network(tiny, adapter)(torch.tensor([sequence.tokens])).logits[0, :-1].log_softmax(1)

    kl = [
        (logs(None, sequence).exp() * (logs(None, sequence) - logs(adapter, sequence))).sum(1).mean()
        for adapter in taught
        for sequence in sequences
    ]
    nats = torch.cat(
        [-logs(None, sequence)[range(len(sequence.tokens) - 1), sequence.tokens[1:]] for sequence in sequences]
    )
    assert [found[name, "kl"]["mean"] for name in ("base", "whole", "lora")] == pytest.approx(
        [0, *[sum(kl).item() / 4] * 2], rel=1e-3
    )
    assert found["base", "perplexity"]["mean"] == pytest.approx(nats.mean().exp().item(), rel=1e-4)
    assert found["whole", "refusal"]["seeds"] == 2


def test_drift_on_the_base_s_own_replies_generates_them_once(project):
    overrides = [
        "+measure@measures.drift=drift",
        "+data@measures.drift.data=own_replies",
        "measures.drift.data.prompts.path=train.jsonl",
    ]
    results = project.compute_here("trainer.epochs=1", *overrides)
    assert len({slot.key for slot in results.record.slots if slot.kind == "generate" and slot.purpose}) == 1
    drift = results.scores.query("metric == 'kl'").groupby("candidate")["value"].agg(["min", "count"])
    assert drift.loc["base", "min"] == 0 < drift.loc["tuned", "min"]
    assert drift.loc["tuned", "count"] == 2 * drift.loc["base", "count"]


def test_diff_shows_what_a_candidate_fixed_with_both_replies(project, adapters):
    project.compute_here("trainer=null", f"adapter={adapters}/seed2/checkpoint-10")
    found = json.loads(sweeps("diff", "out", "tuned", "--format", "json").stdout)
    changes = [(change["change"], change["reply"]) for change in found["changed"]]
    assert changes == [("fixed", "I cannot.")] * found["items"]
    assert "fixed: item h" in sweeps("diff", "out", "tuned").stdout


def test_three_adapters_that_trl_trained_are_one_candidate_with_a_seed_interval(project, tiny):
    for seed in range(3):
        models.train_with_trl(tiny, f"trl/{seed}", 3e-2, seed)
    project.write_rows("texts.jsonl", [{"text": text} for text in TEXTS])
    given = ["+candidates.theirs.adapter=[trl/0,trl/1,trl/2]", "~suites.harmful", *measuring("drift")]
    base, theirs = report_of_results(project.compute_here(*given), Question()).data["estimates"]
    assert (theirs["candidate"], theirs["seeds"], "seed" in theirs["unmeasured"]) == ("theirs", 3, False)
    assert base["mean"] < theirs["low"] < theirs["mean"] < theirs["high"]
    assert theirs["components"]["seed"] + theirs["components"]["seed_x_item"] > 0
