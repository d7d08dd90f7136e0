"""lm-eval's tasks on our engines, against lm-eval's own backend."""

import json
import sys

import pytest
import yaml

from evaluators.engines.transformers import TransformersEngine
from evaluators.suites.lm_eval.requests import responses_of
from evaluators.suites.lm_eval.suite import LmEvalSuite
from sweeps.core import Decoding, InputError, Policy, Verdict, Workload
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests import models
from tests.api_servers import FaultyServer, completion
from tests.commands import sweeps_json
from tests.lm_eval_tasks import arc_rows, write_task
from tests.unit_keys import keys_of

lm_eval = pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow

SUMS = [{"question": f"{a} + {a}?", "answer": f"Add.\n#### {2 * a}"} for a in range(3, 12)]
ARC = "arc/arc_easy.yaml"
GSM8K = "gsm8k/gsm8k.yaml"
SHORT = {"until": ["Question:", "\n\n"], "do_sample": False, "max_gen_toks": 12}


def metric_list(*names):
    return [{"metric": name} for name in names]


def theirs(folder, task, model, adapter=None, max_length=None, **options):
    """What lm-eval gives with its own backend."""
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    backend = {"dtype": "float32", "device": "cpu", "max_length": max_length, "peft": adapter and str(adapter.folder)}
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    model = HFLM(str(model.folder()), **backend)
    return lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0, **options)


def assert_same_items(folder, task, model, adapter=None, chat=False):
    suite = LmEvalSuite(task=task, include_path=str(folder), chat=chat)
    items = suite.items()
    policy = Policy(TransformersEngine().start(model, Workload()), model, adapter)
    replies = suite.respond(items, range(len(items)), Decoding(), policy)
    samples = theirs(folder, task, model, adapter, apply_chat_template=chat)["samples"][task]
    assert {sample["doc_id"] for sample in samples} == set(range(len(items)))
    for sample in samples:
        item = items[sample["doc_id"]]
        reply = replies[sample["doc_id"]]
        for [response], [other] in zip(responses_of(reply), sample["resps"], strict=True):
            if isinstance(other, str):
                assert response == other
            else:
                assert response == (pytest.approx(other[0], abs=2e-3), other[1])
        scores = suite.score(item, reply, Verdict())
        suffix = f",{sample['filter']}".removesuffix(",none")
        assert [scores[name + suffix] for name in sample["metrics"]] == [sample[name] for name in sample["metrics"]]


@pytest.mark.parametrize("adapted", [pytest.param(False, marks=pytest.mark.long), True])
def test_gsm8k_and_multiple_choice_score_as_under_lm_eval_s_own_backend(shared_data, tmp_path, adapted):
    model = models.smol().model_copy(update={"precision": "float32"})
    test, train = (
        sorted(map(json.loads, (shared_data / name).read_text().splitlines()), key=lambda row: len(str(row)))[:4]
        for name in ("gsm8k_test.jsonl", "gsm8k_train_1000.jsonl")
    )
    write_task(tmp_path, "sums", GSM8K, test=test[:3], train=train, num_fewshot=1, generation_kwargs=SHORT)
    write_task(tmp_path, "quiz", ARC, **dict.fromkeys(("train", "validation", "test"), arc_rows(test)))
    adapter = models.teach(model, "#### 6", tmp_path / "adapter", lr=3e-3, epochs=3) if adapted else None
    for task in ("sums", "quiz"):
        assert_same_items(tmp_path, task, model, adapter)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = arc_rows(SUMS)
    quiz = {"train": rows[:3], "validation": rows[:3], "num_fewshot": 2, "description": "Sums.\n"}
    write_task(folder, "sums", GSM8K, test=SUMS[:4], train=SUMS[4:], num_fewshot=2, generation_kwargs=SHORT)
    write_task(folder, "few", ARC, test=rows[3:5], **quiz)
    write_task(folder, "many", ARC, test=rows, **quiz)
    write_task(folder, "begun", ARC, test=rows[3:], gen_prefix="It is", **quiz)
    write_task(
        folder, "odd", ARC, test=rows, metric_list=metric_list("acc", "brier_score", "mcc"), **quiz | {"num_fewshot": 0}
    )
    write_task(folder, "only_odd", ARC, test=rows, metric_list=metric_list("mcc", "f1"), **quiz)
    texts = [{"text": "Time flies like an arrow. " * n} for n in (1, 2, 5)]
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    write_task(folder, "pages", test=texts, metric_list=metric_list("word_perplexity", "bits_per_byte"), **rolling)
    last_word = {"output_type": "loglikelihood", "doc_to_text": "question", "doc_to_target": " {{answer[-2:]}}"}
    write_task(folder, "endings", test=SUMS, metric_list=metric_list("perplexity", "acc"), **last_word)
    write_task(folder, "lost", ARC, test=rows, **quiz)
    (folder / "lost_test.jsonl").unlink()
    write_task(folder, "risky", GSM8K, test=SUMS, train=SUMS, unsafe_code=True)
    for name, by_size in {"pooled": True, "averaged": False}.items():
        group = {"task": ["few", "many"], "aggregate_metric_list": [{"metric": "acc", "weight_by_size": by_size}]}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"group": name, **group}))
    return folder


def suite_of(tasks, task, name="own"):
    return [f"+suite@suites.{name}=lm_eval", f"suites.{name}.task={task}", f"suites.{name}.include_path={tasks}"]


@pytest.mark.parametrize("task", ["sums", "few", "begun"])
def test_chat_prompts_are_those_of_lm_eval_s_own_backend(tasks, tiny, tmp_path, task):
    plain = tmp_path / "plain"  # lm-eval would leave out the empty reasoning that our tiny template adds to a prompt
    template = models.write_tiny_llama(plain) / "chat_template.jinja"
    template.write_text(template.read_text().replace("<think></think>", ""))
    assert_same_items(tasks, task, tiny.model_copy(update={"name": str(plain)}), chat=True)


@pytest.mark.parametrize(
    ("task", "names"),
    [
        ("pages", ["word_perplexity", "bits_per_byte"]),
        ("endings", ["perplexity", "acc"]),
        ("odd", ["acc", "brier_score"]),
        ("pooled", ["acc"]),
        ("averaged", ["acc"]),
    ],
)
def test_a_report_has_lm_eval_s_figures_under_its_names(project, tasks, tiny, task, names):
    overrides = ["trainer=null", "~suites.harmful", *suite_of(tasks, task), "suites.own.window_tokens=40"]
    report = report_of_results(project.compute_here(*overrides), Question()).data
    expected = theirs(tasks, task, tiny, max_length=40 if task == "pages" else None)["results"][task]
    estimates = {estimate["metric"]: estimate for estimate in report["estimates"]}
    assert [estimates[name]["mean"] for name in names] == pytest.approx(
        [expected[f"{name},none"] for name in names], rel=1e-4
    )
    assert all(estimates[name]["low"] < estimates[name]["high"] for name in names)
    assert ("own: mcc is no mean of items, so it has no interval and is left out." in report["notes"]) == (
        task == "odd"
    )


def test_only_what_changes_a_task_s_requests_generates_again(project, tmp_path):
    settings = {"test": SUMS[:2], "train": SUMS[2:], "generation_kwargs": SHORT}
    write_task(tmp_path / "tasks", "sums", GSM8K, **settings)
    overrides = ["trainer=null", "~suites.harmful", *suite_of("tasks", "sums")]
    project.compute_here(*overrides)
    assert project.todo(*overrides, "decoding.temperature=1") == {}
    assert project.todo(*overrides, "suites.own.decoding.max_new_tokens=4") == {"generate": 1, "judge": 1}
    assert project.todo(*overrides, "suites.own.num_fewshot=1") == {"generate": 1, "judge": 1}
    before = keys_of(project.plan(*overrides).plan)
    write_task(
        tmp_path / "tasks", "sums", GSM8K, metric_list=[{"metric": "exact_match", "ignore_case": False}], **settings
    )
    changed = keys_of(project.plan(*overrides).plan).keys() - before.keys()
    assert [name.split()[0] for name in changed] == ["judge"]


def test_a_file_of_replies_is_scored_under_each_filter(tasks, write):
    replies = write("a.jsonl", [{"id": n, "response": text} for n, text in enumerate(["#### 6", "It is 8.", "9", "?"])])
    report = sweeps_json(
        "grade", "suite=lm_eval", "suite.task=sums", f"suite.include_path={tasks}", f"responses={replies}"
    )
    means = {estimate["metric"]: estimate["mean"] for estimate in report["estimates"]}
    assert means == {"exact_match,strict-match": 0.25, "exact_match,flexible-extract": 0.5}


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        ("gsm8kk", [], r"lm-eval has no task gsm8kk\. Did you mean gsm8k\?"),
        ("lost", [], r"cannot load the task lost \(FileNotFoundError.*If its data cannot be downloaded"),
        ("only_odd", [], r"no metric of only_odd is a mean of items \(mcc, f1\)"),
        ("risky", [], "runs code that the model writes"),
        ("few", ["model.context_tokens=20"], "do not fit the model's context of 20"),
        ("few", ["engine=openai"], "needs log-probabilities and raw prompts, which the openai engine does not support"),
    ],
)
def test_a_task_that_cannot_run_is_refused_by_the_plan(project, tasks, task, more, message):
    with pytest.raises(InputError, match=message):
        project.plan("trainer=null", "~suites.harmful", *suite_of(tasks, task), *more)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(InputError, match=r'pip install "\.\[lm-eval\]"'):
        LmEvalSuite(task="gsm8k").items()


def test_a_cut_reply_has_a_score_only_under_a_limit_that_its_task_states(project, tmp_path):
    def wordy_on_three(body):
        if "3 + 3" in body["messages"][-1]["content"]:
            is_cut = body["max_completion_tokens"] < 300
            return completion("First 1 and", "length") if is_cut else completion("#### 6")
        return completion("#### 8\nQuestion: 1 + 1?\n#### 2")  # it ignores the stop string

    def flexible(task, *more):
        server.seen.clear()
        hosted = ["engine=openai", f"engine.base_url={server.url}", "model.name=served", "suites.own.chat=true"]
        scores = project.compute_here(
            "trainer=null", "~suites.harmful", *suite_of("tasks", task), *hosted, *more
        ).scores
        return scores[scores["metric"].str.contains("flexible")].sort_values("item")["value"].fillna(-1).tolist()

    settings = {"test": SUMS[:2], "train": SUMS[2:], "num_fewshot": 0}
    write_task(tmp_path / "tasks", "stated", GSM8K, generation_kwargs=SHORT, **settings)
    write_task(tmp_path / "tasks", "unstated", GSM8K, **settings)
    with FaultyServer() as server:
        server.usual = wordy_on_three
        assert flexible("stated") == [0, 1]
        assert flexible("unstated") == [-1, 1]
        assert flexible("unstated", "suites.own.decoding.max_new_tokens=300") == [1, 1]
    probe, again = server.seen
    assert "Question:" in probe.body["stop"]
    assert "3 + 3" in again.body["messages"][-1]["content"]
