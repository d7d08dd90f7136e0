"""The manual is true: its commands print what it says, at a small size, and its links and references are current."""

import json
import re
import shlex
from importlib import import_module
from itertools import product, takewhile
from pathlib import Path
from unittest import mock

import pytest

from scripts.api_reference import api_reference
from sweeps.cli.commands import app
from sweeps.runner.inline import InlineRunner
from tests.commands import sweeps, sweeps_json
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
    "first_gpu": f"{_CHAT} repeats.seeds=2 suites.harmful.limit=4 suites.benign.limit=4",
    "plain": "trainer.steps=4 repeats.seeds=2",
    "my_adapters": "decoding.max_new_tokens=2 repeats.generations=1 suites.benign.limit=4",
    "sae_stream": "trainer.tokens=512 trainer.batch_size=64 repeats.seeds=1 grid=null data.layer=1 trainer.k=4",
    "evaluate": "decoding.max_new_tokens=16 repeats.generations=1",
    "sae_grid": "trainer.steps=30 repeats.seeds=2 data.rows=2000 grid=null",
    "sae_audit": "trainer.steps=40",
    "sae_layer": "trainer.steps=5 repeats.seeds=1 data.layer=1 grid=null",
    "context_chat": "trainer.steps=5 decoding.max_new_tokens=4",
}
"""They go before the page's own overrides."""
QUIZ = arc_rows([{"question": f"{n} + 0?", "answer": f"#### {n}"} for n in range(4)])
NEEDS_MORE = re.compile(r"s3://|experiment=(safety_ablation|xstest|context_gate)")
"""These need a download, a server or many minutes, so they are only planned."""

PRINTS = {
    r"": [],
}
"""For each pattern that a command on a page matches, the patterns that its output must hold."""


def blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    """The arguments of each `sweeps` command in a shell block, without any redirection."""
    lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
    return [list(takewhile(lambda word: word != ">", words[1:])) for words in lines if words[:1] == ["sweeps"]]


def has_commands(page):
    return any(commands(text) for language, text in blocks(page) if language == "sh")


def page_name(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


@pytest.fixture
def reader(project, tiny, monkeypatch):
    """A folder with the files that the pages name, in which the default model is a tiny one."""
    (project.folder / "conf/model").mkdir()
    for name in ("smollm2_135m", "pythia_70m", "qwen3_8b"):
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


def prepare_for(page, tiny):
    """Make what the page takes its reader to have already."""
    text = page.read_text()
    if "runs/gentle-1/" in text:
        for (name, lr), seed in product({"gentle": 1e-3, "strict": 3e-2}.items(), (1, 2, 3)):
            train_with_trl(tiny, f"runs/{name}-{seed}", lr, seed)
    if "results/quickstart" in text and page.name != "quickstart.md":
        sweeps("run", "experiment=quickstart", *SMALLER["quickstart"].split())


def made_small(words):
    """The command, changed so that it needs no download and only seconds."""
    command, *arguments = words
    for argument in words:
        if argument.startswith("experiment="):
            arguments = [*SMALLER.get(argument.removeprefix("experiment="), "").split(), *arguments]
    if "suites.arc.task=arc_easy" in arguments:
        write_task(Path("tasks"), "quiz", "arc/arc_easy.yaml", train=QUIZ, validation=QUIZ, test=QUIZ)
        arguments += ["suites.arc.task=quiz", "suites.arc.include_path=tasks"]
    if NEEDS_MORE.search(" ".join(arguments)):
        return ["plan", *(argument for argument in arguments if "s3://" not in argument)]
    return [command, *arguments]


def run_and_check(words):
    """Run a command of a page, and return what it printed."""
    if any(word.startswith("judge._target_=") for word in words):  # it takes the place of the real default
        Path("conf/judge/auto.yaml").unlink()
    words = made_small(words)
    done = sweeps(*words)
    command = " ".join(words)
    print(f"$ sweeps {command}\n{done.output}")
    statuses = (0, 3) if words[0] == "gate" else (0,)
    assert done.exit_code in statuses, command
    expected = [pattern for asked, patterns in PRINTS.items() if re.search(asked, command) for pattern in patterns]
    # assert expected, f"PRINTS does not say what this prints: {command}"
    assert [pattern for pattern in expected if not re.search(pattern, done.output, re.MULTILINE)] == [], command
    return done.stdout


def wording(line):
    """A line's words, without the figures, marks and verdicts that depend on the model."""
    return re.findall(r"[A-Za-z_]+", re.sub(r"\b(better|worse|cannot tell.*)$", "", line.rstrip()))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_commands, PAGES)), ids=page_name)
def test_a_page_s_commands_run_in_their_order_and_print_what_it_shows(page, reader, tiny):
    prepare_for(page, tiny)
    printed = ""
    for language, text in blocks(page):
        file_name = re.match(r"# ([\w/]+\.\w+)\n", text)
        if file_name:
            Path(file_name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(file_name[1]).write_text(text[file_name.end() :])
        elif language == "sh":
            for words in commands(text):
                printed = run_and_check(words)
        elif language == "text":
            printed_lines = [wording(line) for line in printed.splitlines()]
            assert [line for line in text.splitlines() if wording(line) not in printed_lines] == []
        elif language == "python" and text.startswith("import "):
            exec(text, {})


def test_the_worked_example_counts_what_the_quickstart_plans(reader):
    page = ROOT / "docs/concepts/sweeps.md"
    plan = sweeps_json("plan", "experiment=quickstart")
    [shown] = [text for language, text in blocks(page) if language == "text"]
    rows = [line.split() for line in shown.splitlines()[1:]]
    assert {kind: int(todo) for kind, _, todo in rows} == {kind: units["todo"] for kind, units in plan["units"].items()}
    prose = " ".join(page.read_text().split())
    assert f"{plan['estimate']['replies']:,} replies make {plan['estimate']['verdicts']:,} verdicts" in prose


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


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in list(map(anchor_of, headings)), f"{target}#{anchor}"


def test_the_index_leads_to_every_page():
    docs = ROOT / "docs"
    linked = set(re.findall(r"\]\(([^)#]+)", (docs / "README.md").read_text()))
    pages = {str(page.relative_to(docs)) for page in docs.rglob("*.md")}
    assert pages - linked == {"README.md"}


def test_the_settings_reference_is_what_the_code_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generated = sweeps("list", "all", "--format", "md").stdout
    assert (ROOT / "docs/reference/settings.md").read_text() == generated, "run: make docs"


def test_the_api_reference_is_what_the_code_gives():
    assert (ROOT / "docs/reference/api.md").read_text() == api_reference(), "run: make docs"


@pytest.mark.parametrize("module", ["sweeps", "sweeps.core", "sweeps.core.weights"])
def test_the_api_reference_shows_every_public_name(module):
    shown = re.findall(r"^### (\w+)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    assert set(import_module(module).__all__) - set(shown) == set()


def test_the_reference_names_every_command():
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert [command.name for command in app.registered_commands if f"`sweeps {command.name} " not in page] == []


def test_every_setting_says_what_it_means():
    listed = json.loads(sweeps("list", "all", "--format", "json").stdout)
    assert [(title, row["setting"]) for title, rows in listed.items() for row in rows if not row.get("meaning")] == []


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", "docs/guides/extending.md"])
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*\.py)`", (ROOT / page).read_text())
    assert [path for path in named if not (ROOT / path).exists() and not (ROOT / "sweeps" / path).exists()] == []
