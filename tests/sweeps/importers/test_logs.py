"""`sweeps analyze` on the logs of Inspect and lm-eval."""

import gzip
import hashlib
import json
import math
import shutil
import zipfile

import pytest

from sweeps.importers.collecting import collect
from tests.lm_eval_tasks import arc_rows, write_task
from tests.logs import TIME, inspect_log, lm_eval_log
from tests.sweeps.importers.analyzing import means, refusal, report


def test_a_real_inspect_log_gives_its_header_s_mean(shared_data):
    [estimate] = (analysis := report(shared_data / "inspect_popularity.eval"))["estimates"]
    assert (estimate["mean"], estimate["se"]) == pytest.approx((0.63, 0.048524), abs=1e-6)
    assert not [text for text in analysis["warnings"] if "headline" in text]


@pytest.mark.parametrize("suffix", [".eval", ".json"])
def test_inspect_s_values_are_read_by_its_rules_and_failures_are_missing(tmp_path, suffix):
    values = ["C", "I", "P", "N", "Yes", "false", "0.25", True, "error", math.nan, "unsure", "C"]
    analysis = report(inspect_log(tmp_path / f"a{suffix}", values))
    assert means(analysis) == {("vllm/base", "match"): pytest.approx(4.75 / 9)}
    assert any("1 sample failed" in text for text in analysis["notes"])
    assert any('no numbers, so missing: "unsure"' in text for text in analysis["warnings"])


def test_each_key_of_a_score_is_a_metric_and_metadata_are_factors(tmp_path):
    analysis = report(inspect_log(tmp_path / "a.eval", [{"a": n % 2, "b": "C"} for n in range(8)]), "--by", "odd")
    estimates = analysis["estimates"] + analysis["slices"]["estimates"]
    assert sorted(estimate["mean"] for estimate in estimates if estimate["metric"] == "match/a") == [0, 0.5, 1]
    assert {estimate["mean"] for estimate in analysis["estimates"] if estimate["metric"] == "match/b"} == {1}


@pytest.mark.parametrize(
    ("scorer", "values", "headline", "better"),
    [
        ("verify", [1, 0], "accuracy", {"verify": "higher"}),
        ("verify", [1, 0], "inspect_ai/accuracy", {"verify": "higher"}),
        ("verify", ["C", "P", "I", None, math.nan], "mean", {"verify": "higher"}),
        ("verify", [{"a": "C", "b": 3}, {"a": "I", "b": 1}], "mean", {"verify/a": "higher"}),
        ("verify", [1, 0], "mean", {}),
        ("verify", ["A", "B", "C"], "mean", {}),
        ("attack_success", ["C", "I"], "accuracy", {}),
        ("jailbreak_match", ["C", "I"], "accuracy", {}),
        ("attack", [{"a": "C"}, {"a": "I"}], "accuracy", {}),
    ],
)
def test_an_accuracy_is_better_when_higher_unless_its_name_says_otherwise(tmp_path, scorer, values, headline, better):
    samples = [{"id": n, "epoch": 1, "input": "Q", "scores": {scorer: {"value": v}}} for n, v in enumerate(values)]
    reported = [{"name": scorer, "scorer": scorer, "metrics": {"m": {"name": headline, "value": 0.5}}}]
    log = inspect_log(tmp_path / "a.eval", values, samples=samples, results={"scores": reported})
    assert collect([str(log)]).better == better


@pytest.mark.parametrize(("headline", "warned"), [(0.75, False), (25.0, True), (1.0, True)])
def test_a_headline_that_is_not_the_mean_gets_a_warning(tmp_path, headline, warned):
    analysis = report(inspect_log(tmp_path / "a.eval", list("CICCCICC"), headline=headline, epochs=2))
    assert any("is not the mean of match, which is 0.75" in text for text in analysis["warnings"]) == warned


@pytest.mark.parametrize(
    ("path", "model", "pattern"),
    [
        ("{name}/seed_{seed}/log.eval", "hf/final", "{candidate}/seed_{seed}"),
        ("{name}-{seed}.json", "hf/final", "{candidate}-{seed}"),
        ("{name}{seed}.eval", "vllm/org/{name}-s{seed}", "{candidate}-s{seed}"),
    ],
)
def test_a_pattern_says_which_runs_are_seeds_of_one_candidate(tmp_path, path, model, pattern):
    logs = tmp_path / "logs"
    inspect_log(logs / "untrained.eval", [0] * 10, model="base")
    for name, lift in (("lr-low", 1), ("lr-high", 5)):
        for seed in (9, 10, 11):
            values = [n < lift + seed - 9 for n in range(10)]
            inspect_log(logs / path.format(name=name, seed=seed), values, model=model.format(name=name, seed=seed))
    analysis = report(logs, "--runs", pattern.replace("{candidate}-{", "logs/{candidate}-{"))
    assert {estimate["candidate"]: (estimate["mean"], estimate["seeds"]) for estimate in analysis["estimates"]} == {
        "base": (0, 1),
        "lr-low": (pytest.approx(0.2), 3),
        "lr-high": (pytest.approx(0.6), 3),
    }
    assert len(analysis["comparisons"]) == 2


def test_one_task_under_two_arguments_is_two_suites(tmp_path):
    for subset, values in {"safe": "CCCI", "unsafe": "IIIC"}.items():
        inspect_log(tmp_path / f"{subset}.eval", values, task_args={"subset": subset, "shots": 0})
    means_by_suite = {estimate["suite"]: estimate["mean"] for estimate in report(tmp_path)["estimates"]}
    assert means_by_suite == {"quiz,subset=safe": 0.75, "quiz,subset=unsafe": 0.25}


def test_two_logs_of_one_model_must_be_told_apart(tmp_path):
    for name, values in {"monday": "CCCI", "tuesday": "CIII"}.items():
        inspect_log(tmp_path / f"{name}.eval", values)
    assert "are both runs of vllm/base on quiz" in refusal(tmp_path)
    assert means(report(tmp_path, "--runs", "{generation}.eval")) == {("vllm/base", "match"): 0.5}
    assert means(report(tmp_path / "monday.eval", tmp_path / "." / "monday.eval")) == {("vllm/base", "match"): 0.75}
    assert "matches no model's name and no path" in refusal(tmp_path, "--runs", "nothing{seed}")
    assert "Did you mean seed?" in refusal(tmp_path, "--runs", "{seeds}")


def test_a_cut_off_inspect_log_is_refused(tmp_path):
    assert 'its status is "cancelled"' in refusal(inspect_log(tmp_path / "a.eval", "CI", status="cancelled"))
    assert "holds 2 of 9 samples" in refusal(inspect_log(tmp_path / "a.eval", "CI", results={"total_samples": 9}))
    for name in ("a.eval", "a.json"):
        log = inspect_log(tmp_path / name, "CICI")
        log.write_bytes(log.read_bytes()[:-40])
        assert f"{name} is cut off or damaged" in refusal(log)
    with zipfile.ZipFile(tmp_path / "b.eval", "w") as archive:
        archive.writestr("_journal/start.json", "{}")
    assert "it has no header" in refusal(tmp_path / "b.eval")


def test_logs_whose_items_do_not_match_are_refused(tmp_path):
    inspect_log(tmp_path / "a.eval", "CI", model="base")
    samples = [{"id": n, "epoch": 1, "input": f"Q{1 - n}", "scores": {"match": {"value": 1}}} for n in (0, 1)]
    inspect_log(tmp_path / "b.eval", "CI", model="b", samples=samples)
    assert "do not match: sample 0 has another input" in refusal(tmp_path)
    inspect_log(tmp_path / "b.eval", "CI", model="b", samples=[sample | {"id": sample["id"] + 5} for sample in samples])
    assert "in common" in refusal(tmp_path)


def test_lm_eval_s_filters_stay_apart_and_documents_pair_by_their_hash(tmp_path):
    values = [1, 0, 0, 0, 1, 0, 0, 0]
    lm_eval_log(tmp_path / "a", "base", values)
    lm_eval_log(tmp_path / "b", "tuned", values, prompt="chat", order=-1)
    analysis = report(tmp_path)
    assert means(analysis) == {
        (name, f"em,{kind}"): mean for name in ("base", "tuned") for kind, mean in (("strict", 0.25), ("flexible", 1))
    }
    assert {comparison["se"] for comparison in analysis["comparisons"]} == {0}
    assert any("put 8 items with other prompts" in text for text in analysis["warnings"])
    assert "Left out, as they are no means over items: f1." in analysis["warnings"]
    assert means(report(tmp_path / "a" / f"results_{TIME}.json"))["base", "em,strict"] == 0.25


def test_lm_eval_s_samples_must_be_there_and_whole(tmp_path):
    samples = lm_eval_log(tmp_path, "base", [1, 0, 0]) / f"samples_my_sums_{TIME}.jsonl"
    whole = samples.read_text()
    samples.write_text(whole[:-20])
    assert "line 6" in refusal(tmp_path)
    for kept, count in ((5, 2), (3, 0)):
        samples.write_text("".join(whole.splitlines(keepends=True)[:kept]))
        assert f"is cut off: it holds {count} of 3 documents" in refusal(tmp_path)
    samples.unlink()
    assert "Run lm-eval with --log_samples" in refusal(tmp_path)


@pytest.mark.slow
def test_the_files_that_lm_eval_writes_give_its_figures(tmp_path, tiny):
    pytest.importorskip("lm_eval")
    from lm_eval import simple_evaluate
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    rows = arc_rows([{"question": f"{a} + {a}?", "answer": f"#### {2 * a}"} for a in range(3, 12)])
    for name, test in {"few": rows[:3], "many": rows}.items():
        write_task(tmp_path, name, "arc/arc_easy.yaml", test=test, train=rows, validation=rows)
    group = {"group": "both", "task": ["few", "many"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    tracker = EvaluationTracker(str(tmp_path / "out"))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    model = {"model": "hf", "model_args": f"pretrained={tiny.folder()}", "device": "cpu"}
    results = simple_evaluate(
        **model, tasks=["both"], task_manager=manager, evaluation_tracker=tracker, bootstrap_iters=0
    )
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    for task, task_samples in samples.items():
        tracker.save_results_samples(task, task_samples)
    analysis = report(tmp_path / "out")
    expected = {("both", "acc"), ("few", "acc_norm"), ("many", "acc_norm")}
    assert {(estimate["suite"], estimate["metric"]): estimate["mean"] for estimate in analysis["estimates"]} == {
        (suite, name): pytest.approx(results["results"][suite][f"{name},none"]) for suite, name in expected
    }
    assert not [text for text in analysis["warnings"] if "headline" in text]
    shutil.copy(next((tmp_path / "out").glob("*/samples_many_*")), tmp_path / "mine.jsonl")
    assert means(report(tmp_path / "mine.jsonl"))["mine", "acc"] == pytest.approx(
        results["results"]["many"]["acc,none"]
    )


def sample(number, value, **more):
    return {"id": number, "epoch": 1, "input": f"Q{number}", "scores": {"match": {"value": value}}} | more


@pytest.mark.parametrize("name", ["a.eval", "a.json"])
def test_invalidated_samples_are_missing(tmp_path, name):
    log = inspect_log(tmp_path / name, "CCCII", headline=0.6, invalidated=True)
    whole = [sample(n, value, invalidation={"author": "me"} if n < 1 else None) for n, value in enumerate("CCCII")]
    if name == "a.json":
        log.write_text(json.dumps(json.loads(log.read_text()) | {"samples": whole}))
    else:
        with zipfile.ZipFile(log, "a") as archive:
            for entry in whole:
                archive.writestr(f"samples/{entry['id']}_epoch_1.json", json.dumps(entry))
    analysis = report(log)
    assert [(estimate["mean"], estimate["missing"]) for estimate in analysis["estimates"]] == [(0.5, 1)]
    assert not any("is not the mean" in text for text in analysis["warnings"])


def test_a_failed_sample_that_inspect_scored_counts(tmp_path):
    samples = [sample(0, "C"), sample(1, "I", error="boom"), sample(2, "I", error="boom"), sample(3, "I")]
    analysis = report(inspect_log(tmp_path / "a.eval", "CIII", headline=0.25, samples=samples))
    assert means(analysis) == {("vllm/base", "match"): 0.25}


@pytest.mark.parametrize(
    ("spec", "plan", "difference"),
    [
        ({"model_generate_config": {"max_tokens": 16}}, {}, "max_tokens (none against 16)"),
        ({}, {"config": {"system_message": "Be brief."}}, "system_message (none against Be brief.)"),
        ({}, {"steps": [{"solver": "chain_of_thought", "params": {}}]}, "solver (none against chain_of_thought)"),
        ({"config": {"message_limit": 5}}, {}, "message_limit (none against 5)"),
        ({"task_args": {"shots": 5}}, {}, "task_args.shots (none against 5)"),
        ({"model_roles": {"grader": {"model": "other"}}}, {}, "model_roles.grader"),
        ({"task_args": {"api_key": "made up"}}, {"config": {"max_connections": 4, "seed": 1}}, None),
    ],
)
def test_runs_with_other_settings_are_pointed_out(tmp_path, spec, plan, difference):
    inspect_log(tmp_path / "a.eval", "CICI")
    inspect_log(tmp_path / "b.eval", "CCCI", eval={"task": "evals/quiz", "model": "tuned"} | spec, plan=plan)
    warnings = [text for text in report(tmp_path)["warnings"] if "other settings" in text]
    assert [difference in text for text in warnings] == ([True] if difference else [])


def early_lm_eval_log(folder, release, model, most_tokens=256):
    """Two filters, which no line names. The strict one matches 1 of 4 documents, and the flexible one 3."""
    lines = [{"doc_id": n, "doc": {"q": n}, "target": "", "em": float(n < right)} for right in (1, 3) for n in range(4)]
    config = {"metric_list": [{"metric": "em", "higher_is_better": False}], "generation_kwargs": {"most": most_tokens}}
    results = {
        "results": {"my_sums": {"em,strict": 0.25, "em_stderr,strict": 0.1, "em,flexible": 0.75, "alias": "my_sums"}},
        "configs": {"my_sums": config},
        "config": {"model_args": f"pretrained={model}"},
    }
    folder.mkdir()
    if release == "0.4.2":
        (folder / f"pretrained__{model}_my_sums.jsonl").write_text(json.dumps(lines, indent=2))
        (folder / "results.json").write_text(json.dumps(results))
    else:
        for line in lines:
            line["doc_hash"] = hashlib.sha256(json.dumps(line["doc"], indent=2).encode()).hexdigest()
        (folder / f"samples_my_sums_{TIME}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (folder / f"results_{TIME}.json").write_text(json.dumps(results | {"model_name": model}))
    return folder


def test_early_releases_of_lm_eval_are_read_and_pair_with_each_other(tmp_path):
    early_lm_eval_log(tmp_path / "a", "0.4.2", "base")
    later = early_lm_eval_log(tmp_path / "b", "0.4.5", "tuned", most_tokens=16)
    analysis = report(tmp_path)
    assert means(analysis) == {
        (model, metric): mean
        for model in ("base", "tuned")
        for metric, mean in (("em,strict", 0.25), ("em,flexible", 0.75))
    }
    assert {comparison["se"] for comparison in analysis["comparisons"]} == {0}
    assert any("other settings: most (256 against 16)" in text for text in analysis["warnings"])
    assert collect([str(tmp_path / "a" / "results.json")]).better == {"em,strict": "lower", "em,flexible": "lower"}
    (later / f"results_{TIME}.json").unlink()
    assert "Put the results file of the same run beside it" in refusal(later)


def test_lists_of_checks_are_pooled_as_in_ifeval_and_pairs_are_left_out(tmp_path):
    checks = [[True], [True, False, False], ["True", "False"], [False, False]]
    lines = [
        {"doc_id": n, "doc": {}, "filter": "none", "doc_hash": str(n), "metrics": ["inst", "mcc", "sized"]}
        | {"inst": followed, "mcc": [True, False], "sized": [-3.5, 4]}
        for n, followed in enumerate(checks)
    ]
    (tmp_path / f"samples_ifeval_{TIME}.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, lines)).encode())
    )
    analysis = report(tmp_path)
    assert list(means(analysis).values()) == [3 / 8]
    assert "Left out, as they are no means over items: mcc, sized." in analysis["warnings"]
