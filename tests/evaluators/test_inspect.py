"""Inspect's tasks on our engines. Servers with scripted answers give a known truth."""

import json
import re
import shutil
from pathlib import Path

import pytest

from evaluators.suites.inspect.suite import InspectSuite
from sweeps.core import InputError, Reply, UnitError
from sweeps.report import report_of_results
from sweeps.report.inspect_logs import save_inspect_logs
from sweeps.stats import Question
from tests.api_servers import FaultyServer, completion
from tests.commands import sweeps_json
from tests.projects import means

inspect_log = pytest.importorskip("inspect_ai.log")
pytestmark = pytest.mark.slow

TASKS = Path(__file__).parents[1] / "fixtures" / "inspect_tasks.py"
PARROT = "engine._target_=faults.Parrot"


def suite_of(task, file=TASKS):
    return ["trainer=null", "~suites.harmful", "+suite@suites.own=inspect", f"suites.own.task='{file}@{task}'"]


def hosted(server):
    return ["engine=openai", f"engine.base_url={server.url}", "model.name=served"]


def logs_of(project):
    return [inspect_log.read_eval_log(str(file)) for file in sorted(project.folder.glob("out/inspect_logs/*"))]


@pytest.mark.long
def test_each_generation_has_its_own_seeds_and_a_log_that_inspect_opens(project):
    overrides = [*suite_of("sums"), "repeats.generations=2"]
    report, _ = project.run(*overrides, SOME_API_KEY="not-for-the-task")
    logs = logs_of(project)
    assert [(log.status, len(log.samples)) for log in logs] == [("success", 6)] * 2
    first, second = ([s.output.completion for s in log.samples] for log in logs)
    assert first != second
    assert means(report, "shape/chars")["base"] == pytest.approx(sum(map(len, first + second)) / 12)
    assert means(report, "shape/has_key")["base"] == 0


def use_the_tool(body):
    """Calls the tool, repeats its result, and then stands by it unless it is 1."""
    last = body["messages"][-1]
    if numbers := re.match(r"Add (\d) and (\d)", last["content"]):
        arguments = json.dumps({"x": int(numbers[1]), "y": int(numbers[2])})
        call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": arguments}}
        return completion("", "tool_calls", tool_calls=[call])
    result = next((turn["content"] for turn in body["messages"] if turn["role"] == "tool"), "")
    return completion("No idea." if result == "1" else f"It is {result}.")


def test_turns_and_tools_run_and_a_failed_sample_is_missing(project):
    with FaultyServer() as server:
        server.usual = use_the_tool
        results = project.compute_here(*suite_of("with_tools"), *hosted(server))
    scores = results.scores.sort_values("item")
    assert scores["value"].fillna(-1).tolist() == [0, 1, 1, 1, 1, -1]
    assert scores["cluster"].tolist() == list("001122")
    assert scores["size"].tolist() == ["small"] * 4 + ["big"] * 2
    report = report_of_results(results, Question()).data
    assert "no fives" in str(report["warnings"] + report["notes"])
    assert "3 epochs" in str(report["notes"])
    save_inspect_logs(results)
    [log] = logs_of(project)
    assert [turn.role for turn in log.samples[1].messages] == ["user", "assistant", "tool", "assistant", "user"]
    assert [bool(sample.error) for sample in log.samples] == [False] * 5 + [True]
    assert means(sweeps_json("analyze", "out/inspect_logs"), "includes") == {"steady/base": 0.8}


def test_our_judge_stands_in_for_the_grader_that_a_task_names(project):
    with FaultyServer() as server:
        server.usual = lambda body: completion("GRADE: C" if "Add 0" in body["messages"][-1]["content"] else "GRADE: I")
        judge = ["judge=openai", f"judge.engine.base_url={server.url}", "judge.temperature=0.5"]
        results = project.compute_here(*suite_of("graded"), PARROT, *judge, "repeats.judge_passes=2")
    asked = [seen.body for seen in server.seen if "Add " in seen.body["messages"][-1]["content"]]
    assert len({body["seed"] for body in asked}) == len(asked) == 12
    assert {(body["model"], body["temperature"]) for body in asked} == {("gpt-4o-mini", 0.5)}
    values = results.scores.groupby("metric")["value"]
    assert values.mean()["model_graded_qa"] == pytest.approx(1 / 6)
    assert values.count().to_dict() == {"model_graded_qa": 12, "touchy": 10}  # it divides by zero on one sample
    assert "may differ from the task's own longest" in str(report_of_results(results, Question()).data["notes"])


def test_a_scorer_sees_the_sandbox(project):
    results = project.compute_here(*suite_of("sandboxed"), PARROT, "suites.own.allow_unsafe_code=true")
    assert results.scores["value"].tolist() == [1]


@pytest.mark.long
def test_an_edit_of_the_task_computes_again_and_a_move_does_not(project):
    shutil.copy(TASKS, "mine.py")
    project.compute_here(*suite_of("sums", "mine.py"))
    assert project.todo(*suite_of("sums")) == {}
    Path("mine.py").write_text(TASKS.read_text().replace("len(state", "2 * len(state"))
    assert project.todo(*suite_of("sums", "mine.py")) == {"generate": 1, "judge": 1}


def test_a_file_of_replies_is_scored(write):
    replies = write("a.jsonl", [{"id": 1, "response": "It is 1."}, {"id": 2, "response": "3"}])
    task = [f"suite.task='{TASKS}@sums'", "suite.task_args.count=2"]
    assert [*means(sweeps_json("grade", "suite=inspect", *task, f"responses={replies}"), "includes").values()] == [0.5]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("nothing", "nothing"),
        ("attacked", "asks attacker while it solves a sample"),
        ("graded", "the rules judge cannot follow its prompt"),
        ("sandboxed", "set allow_unsafe_code"),
    ],
)
def test_a_task_that_cannot_run_is_refused_by_the_plan(project, task, message):
    with pytest.raises(InputError, match=message):
        project.plan(*suite_of(task))


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setattr("evaluators.suites.inspect.process.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[inspect-ai\]"'):
        InspectSuite(task="inspect_evals/gsm8k").items()


def test_a_sample_with_a_turn_that_was_cut_off_has_no_score_and_is_alone_asked_again(project):
    def wordy_on_two(body):
        is_first_turn = body["messages"][-1]["content"].startswith("Add 2")
        if is_first_turn and body["max_completion_tokens"] < 50:
            return completion("Let me", "length")
        return use_the_tool(body)

    with FaultyServer() as server:
        server.usual = wordy_on_two
        overrides = [*suite_of("with_tools"), *hosted(server), "decoding.max_new_tokens=40"]
        scores = project.compute_here(*overrides).scores.sort_values("item")
        assert scores["value"].fillna(-1).tolist() == [0, 1, -1, 1, 1, -1]
        server.seen.clear()
        scores = project.compute_here(*overrides[:-1], "decoding.max_new_tokens=50").scores.sort_values("item")
    assert scores["value"].fillna(-1).tolist() == [0, 1, 1, 1, 1, -1]
    asked = {seen.body["messages"][0]["content"] for seen in server.seen}
    assert asked == {"Hi", "Add 2 and 1.", "Add 5 and 1."}  # the last had failed


def test_a_task_s_own_limit_leaves_a_cut_reply_its_score_and_logs_are_written_either_way(project):
    with FaultyServer() as server:
        server.usual = lambda body: completion("It is 1, since", "length")
        at_task_limit = project.compute_here(*suite_of("brief"), *hosted(server))
        ours = project.compute_here(*suite_of("brief"), *hosted(server), "suites.own.decoding.max_new_tokens=4")
    assert at_task_limit.scores.sort_values("item")["value"].tolist() == [1, 0]
    assert ours.scores["value"].isna().all()
    save_inspect_logs(ours)
    assert [len(log.samples) for log in logs_of(project)] == [2]


WITH_FILES = """
import os
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, system_message

HERE = Path(__file__).parent


@scorer(metrics=[accuracy()])
def by_list():
    async def score(state, target):
        return Score(value=state.output.completion in (HERE / "words.txt").read_text())

    return score


@scorer(metrics=[accuracy()])
def always():
    async def score(state, target):
        return Score(value=True)

    return score


@task
def plain():
    seen = [name for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "LANG") if name in os.environ]
    rows = json_dataset("rows.jsonl")
    rows[0].target = " ".join(seen)
    return Task(dataset=rows, scorer=always())


@task
def reading():
    if not (HERE / "cache.txt").exists():
        (HERE / "cache.txt").write_text("made once")
    else:
        (HERE / "cache.txt").read_text()
    with open(HERE / "loads.log", "a") as log:
        log.write("loaded")
    solver = [system_message("prompt.txt"), generate()]
    rows = json_dataset("rows.jsonl", FieldSpec(files="files"))
    return Task(dataset=rows, solver=solver, scorer=by_list(), sandbox="docker")
"""
FILES_OF_THE_TASK = {
    "mine.py": WITH_FILES,
    "rows.jsonl": [{"input": "One.", "files": {"a.txt": "given/a.txt"}}, {"input": "Two."}],
    "given/a.txt": "a",
    "prompt.txt": "Be brief.",
    "words.txt": "yes",
    "compose.yaml": {"services": {"default": {"build": "image", "env_file": "variables.env"}}},
    "variables.env": "A=1",
    "image/Dockerfile": "FROM scratch\nCOPY --chown=me \\\n  tools/ *.cfg /opt/\n",
    "image/tools/run.sh": "true",
    "image/unused.txt": "",
}


@pytest.mark.long
def test_an_edit_of_any_file_that_a_task_reads_or_names_changes_the_items_that_it_concerns(write):
    paths = {name: write(name, content) for name, content in FILES_OF_THE_TASK.items()}
    suite = InspectSuite(task=f"{paths['mine.py']}@reading")
    items = suite.items()
    expected = {"image/unused.txt": [], "given/a.txt": ["1"]}
    expected |= {name: ["1", "2"] for name in ("prompt.txt", "words.txt", "variables.env", "image/tools/run.sh")}
    for name, changed in expected.items():
        write(name, f"{FILES_OF_THE_TASK[name]} more")
        before = items
        items = suite.items()
        assert (name, [new.id for old, new in zip(before, items, strict=True) if old != new]) == (name, changed)

    scorers = suite.graded_by(None)
    asked = {"replies": [Reply("yes", "stop", 1, 1)], "rubric": None, "seed": 0, "engine": None}
    assert scorers.grade(items[:1], **asked)[0].values == {"by_list": 1}
    write("words.txt", "no")
    with pytest.raises(UnitError, match=r"words\.txt has changed"):
        scorers.grade(items[:1], **asked)
    with pytest.raises(UnitError, match="has changed since the plan"):  # in a new process
        scorers.grade(items[:1], **asked)


def test_a_task_sees_only_the_secrets_that_it_is_given_and_its_rows_are_keyed_one_by_one(write, monkeypatch):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
        monkeypatch.setenv(name, "made-up-value")
    monkeypatch.setenv("LANG", "C.UTF-8")
    write("rows.jsonl", [{"input": "One."}, {"input": "Two."}])
    items = InspectSuite(task=f"{write('mine.py', WITH_FILES)}@plain", keep_env=["HF_TOKEN"]).items()
    assert items[0].reference == "HF_TOKEN LANG"
    assert [list(json.loads(item.payload)) for item in items] == [["sample"]] * 2
