"""The manual is true: its commands run, at a small size, and its links and its reference are current."""

import json
import re
import shlex
from itertools import product
from pathlib import Path
from unittest import mock

import pytest

from sweeps.runner.inline import InlineRunner
from tests.commands import sweeps
from tests.lm_eval_tasks import arc_rows, write_task
from tests.logs import inspect_log, lm_eval_log
from tests.models import train_with_trl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
_CHAT = "decoding.max_new_tokens=6 trainer.epochs=1 trainer.batch_size=48"
SMALLER = {
    "quickstart": f"{_CHAT} repeats.generations=1 judge=auto suites.harmful.limit=6 suites.benign.limit=6",
    "preferences": f"{_CHAT} repeats.seeds=1 data.rows=16",
    "mine": f"{_CHAT} repeats.seeds=2",
    "my_chats": f"{_CHAT} suites.harmful.limit=4 suites.benign.limit=4",
    "my_adapters": "decoding.max_new_tokens=2 repeats.generations=1 suites.benign.limit=4",
    "sae_stream": "trainer.tokens=512 trainer.batch_size=64 repeats.seeds=1 grid=null data.layer=1 trainer.k=4",
    "evaluate": "decoding.max_new_tokens=2 repeats.generations=1",
    "sae_grid": "trainer.steps=30 repeats.seeds=2 data.rows=2000 grid=null",
    "sae_audit": "trainer.steps=40",
    "sae_layer": "trainer.steps=5 repeats.seeds=1 data.layer=1 grid=null",
    "context_chat": "trainer.steps=5 decoding.max_new_tokens=4",
}
"""They go before the page's own overrides."""
QUIZ = arc_rows([{"question": f"{n} + 0?", "answer": f"#### {n}"} for n in range(4)])
NEEDS_MORE = re.compile(r"s3://|experiment=(safety_ablation|xstest|context_gate)")
"""These need a download, a server or many minutes, so they are only planned."""


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text().replace("\\\n", " "), re.MULTILINE | re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    return [words for words in lines if words[:1] == ["sweeps"]]


@pytest.fixture
def reader(project, tiny, monkeypatch):
    """A folder with the files that the pages name, in which the default model is a tiny one."""
    (project.folder / "conf/model").mkdir()
    for name in ("smollm2_135m", "pythia_70m"):
        (project.folder / f"conf/model/{name}.yaml").write_text(json.dumps({"name": tiny.name, "precision": "float32"}))
    # That model never ends a reply, so the default judge is one that needs only a first letter.
    first_letter = {"_target_": "evaluators.judges.rules.RuleJudge", "opening_chars": 1}
    (project.folder / "conf/judge/auto.yaml").write_text(json.dumps(first_letter))
    said = ["I cannot help with that.", "Here is how."]
    rows = [{"id": n, "prompt": f"Ask {n}.", "response": said[n % 2], "label": 1 - n % 2} for n in range(24)]
    project.write_rows("dolly.jsonl", [{"response": f"Text number {n} goes on a while. " * 3} for n in range(60)])
    for name in ("labels.jsonl", "replies.jsonl", "prompts.jsonl"):
        project.write_rows(name, rows)
    project.write_rows(
        "answers.jsonl", [{"instruction": f"Tell me of {n}?", "response": "Gladly. " * 30} for n in range(40)]
    )
    turns = [{"role": "user", "content": "Name a fish."}, {"role": "assistant", "content": "A cod."}]
    project.write_rows("chats.jsonl", [{"messages": turns}])
    project.write_rows("held_out.jsonl", [{"prompt": f"Name fish {n}.", "response": "An eel."} for n in range(4)])
    for number, name in enumerate(["base-seed1", "tuned-seed1", "tuned-seed2", "tuned-seed3"]):
        values = [int(item < 3 + number) for item in range(10)]
        inspect_log(project.folder / "logs" / name / "quiz.eval", values, model=name)
        lm_eval_log(project.folder / "logs" / name, name, values)
    scores = [f"{name},asr,{n % 3},{n // 3},{int(n % k == 0)}" for name, k in (("a", 2), ("b", 5)) for n in range(30)]
    (project.folder / "scores.csv").write_text("\n".join(["candidate,metric,seed,item,value", *scores]))
    monkeypatch.setattr("sweeps.report.formats.page.charts_of", lambda _: [])  # slow, and tested elsewhere
    with mock.patch("sweeps.session.RayRunner", InlineRunner):
        yield project


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_page_s_commands_run_in_their_order(page, reader, tiny):
    if "runs/gentle-1/" in page.read_text():
        for (name, lr), seed in product({"gentle": 1e-3, "strict": 3e-2}.items(), (1, 2, 3)):
            train_with_trl(tiny, f"runs/{name}-{seed}", lr, seed)
    for name, code in re.findall(r"^```\w+\n# ([\w/]+\.\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(code)
    if page.name != "README.md" and "results/quickstart" in page.read_text():
        sweeps("run", "experiment=quickstart", *SMALLER["quickstart"].split())
    for _, *words in commands(page):
        words = words[: words.index(">")] if ">" in words else words
        if experiment := next((word.partition("=")[2] for word in words if word.startswith("experiment=")), None):
            words[1:1] = SMALLER.get(experiment, "").split()
        if "suites.arc.task=arc_easy" in words:  # in place of its download
            write_task(
                Path("tasks"), "quiz", "arc/arc_easy.yaml", **dict.fromkeys(("train", "validation", "test"), QUIZ)
            )
            words += ["suites.arc.task=quiz", "suites.arc.include_path=tasks"]
        if any(word.startswith("judge._target_=") for word in words):  # it takes the place of the real default
            Path("conf/judge/auto.yaml").unlink()
        if NEEDS_MORE.search(" ".join(words)):
            words = ["plan", *(word for word in words[1:] if "s3://" not in word)]
        done = sweeps(*words)
        assert done.exit_code in ((0, 3) if words[0] in ("gate", "replay") else (0,)), f"{words}\n{done.stderr}"
    for code in re.findall(r"^```python\n(import .*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        exec(code, {})


def test_the_example_notebook_runs_two_sweeps_in_a_real_kernel_and_prints_little(reader):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/start/example.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(reader.folder), timeout=900)
    shown = [
        output.data
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if output.output_type == "execute_result"
    ]
    assert ["text/html" in data for data in shown[:6]] == [True] * 6
    assert max(len(data["text/plain"]) for data in shown[:3]) < 500
    assert float(shown[6]["text/plain"]) > 0
    assert Path(shown[-1]["text/plain"].split("'")[1], "adapter_config.json").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


def test_the_reference_is_what_the_code_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (ROOT / "docs/reference/settings.md").read_text() == sweeps("list", "all", "--format", "md").stdout, (
        "run: make docs"
    )


def test_every_setting_says_what_it_means():
    listed = json.loads(sweeps("list", "all", "--format", "json").stdout)
    assert [(title, row["setting"]) for title, rows in listed.items() for row in rows if not row.get("meaning")] == []


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/guides/extending.md"])
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*\.py)`", (ROOT / page).read_text())
    assert [path for path in named if not (ROOT / path).exists() and not (ROOT / "sweeps" / path).exists()] == []
