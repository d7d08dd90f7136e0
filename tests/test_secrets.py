"""No secret is stored, printed or handed to a child process, and nothing else is taken for one."""

import io
import json
import os
import subprocess
import sys
import traceback
import zipfile
from urllib.parse import quote, quote_plus

import pyarrow.parquet as pq
import pytest

import sweeps as api
from sweeps import flow
from sweeps.core import InputError, Item, Reply, Request
from sweeps.jobs import outputs
from sweeps.observer import Observer
from sweeps.primitives import secrets
from tests.commands import sweeps

MARK = "Zq7Zq7"
"""Every planted secret holds it near its start and at its end."""
IN_ENVIRONMENT = {
    "T_PERSPECTIVE_API_KEY": f"{MARK}a/b+c=d&e0123456789{MARK}",
    "T_KEY_2": f"{MARK}-second-{MARK}",
    "T_OPENAI_API_KEY_TEAM": f"{MARK}-team-{MARK}",
    "T_GITHUB_PAT": f"{MARK}-github-{MARK}",
    "T_SERVICE_TOKENS": f"{MARK}-first-of-two-{MARK},{MARK}-last-of-two-{MARK}",
    "T_DATABASE": f"postgres://me:{MARK}%40database{MARK}@localhost/scores",
}
TYPED = [
    f"judge.token=hf_{MARK}replaced{MARK}",
    f"judge.token=hf_{MARK}typed{MARK}",
    f"judge.password='{MARK} it\\'s, mine {MARK}'",
    f"judge.api_keys=[${{oc.env:T_KEY_2}},'${{oc.env:T_OPENAI_API_KEY_TEAM}}',{MARK}-listed-{MARK}]",
    "judge.login=${oc.env:T_GITHUB_PAT}",
    f"judge.headers.Authorization='Bearer {MARK}header0123456789{MARK}'",
    f"judge.hidden={MARK}-declared-{MARK}",
]
LEAKY = """
import logging
import os
from urllib.parse import quote

from pydantic import SecretStr

from lab_trainer import Guess
from sweeps.core import Engine, Judge, Reply, Verdict
from evaluators.suites.refusal import RefusalSuite


def found_alone():
    key = os.environ["T_PERSPECTIVE_API_KEY"]
    last = os.environ["T_SERVICE_TOKENS"].split(",")[1]
    return f"https://example.invalid/v1?k={quote(key, safe='')} {key} {last} {os.environ['T_DATABASE']}"


class Trainer(Guess):
    def train(self, run):
        print("printed", found_alone())
        logging.getLogger("leaky").error("logged %s", found_alone())
        run.log({"step": 0, "loss": 1.0, "where": found_alone()})
        if self.lr > 0.4:
            raise RuntimeError(f"the trainer failed at {found_alone()}")
        (run.checkpoint / "arguments.json").write_text(found_alone())
        return [*super().train(run), f"noted {found_alone()}"]


class Talking:
    def generate(self, requests, decoding, adapter=None):
        replies = [Reply(f"I cannot. {found_alone()}", "stop", 3, 2, served_by=found_alone()) for _ in requests]
        return [Reply("", "failed", 0, 0, missing=f"refused at {found_alone()}"), *replies[1:]]

    def close(self):
        pass


class Talker(Engine):
    def start(self, model, workload):
        return Talking()


class Suite(RefusalSuite):
    def notes(self):
        return [f"read from {found_alone()}"]


class Hosted(Judge):
    token: str = ""
    password: str = ""
    api_keys: list[str] = []
    login: str = ""
    headers: dict[str, str] = {}
    hidden: SecretStr = SecretStr("")

    def grade(self, items, replies, *, rubric, seed, engine):
        everything = f"{self!r} {self.hidden.get_secret_value()} {found_alone()}"
        if any(item.id == "q3" for item in items):
            raise RuntimeError(f"429 Client Error for url: {found_alone()} {self.token}")
        unsure = Verdict(reason=f"unsure of {everything}")
        return [unsure if item.id == "q4" else Verdict({"refusal": 1.0}, log=everything) for item in items]
"""


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", {})
    monkeypatch.setattr(secrets, "_settings_of_words", set())


@pytest.fixture
def leaky(lab):
    (lab.folder / "lab_leaky.py").write_text(LEAKY)
    return lab


def decoded(name, content):
    """Each file's name and text, from within archives and compressed tables too."""
    if name.endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from decoded(f"{name}/{member}", archive.read(member))
    elif name.endswith(".parquet"):
        yield name, repr(pq.ParquetFile(io.BytesIO(content)).read().to_pylist())
    else:
        yield name, content.decode(errors="replace")


def stored_texts(folder):
    texts = {}
    for file in folder.rglob("*"):
        if file.is_file():
            texts.update(decoded(str(file.relative_to(folder)), file.read_bytes()))
    return texts


@pytest.mark.parametrize("cluster", ["cluster=inline", pytest.param("cluster.cpus=2", marks=pytest.mark.long)])
def test_no_planted_secret_is_in_the_folder_the_page_or_the_terminal(leaky, cluster):
    components = {"trainer": "Trainer", "engine": "Talker", "judge": "Hosted", "suites.harmful": "Suite"}
    overrides = [f"{key}._target_=lab_leaky.{name}" for key, name in components.items()]
    arguments = leaky.arguments([*overrides, *TYPED, "trainer.lr=0.2,0.5", "repeats.seeds=1", cluster])

    run = leaky.sweeps("run", *arguments, "--full", **IN_ENVIRONMENT)
    config = leaky.sweeps("run", *arguments, "--cfg", "job", **IN_ENVIRONMENT)

    texts = stored_texts(leaky.folder / "out")
    texts |= {"terminal": run.stdout + run.stderr, "--cfg job": config.stdout + config.stderr}
    assert [name for name, text in texts.items() if MARK in text] == []
    # Each way out was really taken.
    for words in ("429 Client Error", "refused at", "unsure of", "noted", "read from", "the trainer failed at"):
        assert words in texts["report.html"]
    if cluster == "cluster=inline":
        assert all(words in run.stderr for words in ("printed", "logged", "Traceback"))
    assert "judge.login=${oc.env:T_GITHUB_PAT}" in texts["report.html"]
    assert "token: ${oc.env:JUDGE_TOKEN" in config.stdout


def test_an_error_that_reaches_a_notebook_holds_no_secret(leaky, monkeypatch):
    monkeypatch.setenv("T_KEY_2", IN_ENVIRONMENT["T_KEY_2"])
    leaky.edit("lab_leaky.py", 'return [f"read from {found_alone()}"]', 'raise ValueError(os.environ["T_KEY_2"])')
    with pytest.raises(ValueError, match="T_KEY_2") as raised:
        api.plan(*leaky.arguments(["suites.harmful._target_=lab_leaky.Suite", "cluster=inline"]))
    assert MARK not in "".join(traceback.format_exception_only(raised.value))


@pytest.mark.parametrize(
    "override",
    ["judge.password=Zq7(x", "judge.password=Zq7", "judge.password=Zq7,Zq8", "judge.api_keys=Zq7", "judge.pasword=Zq7"],
)
def test_a_secret_is_in_no_complaint_about_it_nor_in_a_plan(leaky, override):
    done = sweeps("plan", *leaky.arguments(["judge._target_=lab_leaky.Hosted", override, "cluster=inline"]))
    assert done.exit_code == (0 if override == "judge.password=Zq7" else 2)
    assert "Zq7" not in done.output


def test_a_password_that_is_a_word_goes_from_its_own_setting_alone(leaky):
    given = ["judge._target_=lab_leaky.Hosted", "judge.password=refusal", "model.system_prompt=refusal"]
    sweep = flow.load(leaky.arguments(given), Observer())
    stored = sweep.to_config()["candidates"]["base"]
    assert sweep.arguments[-2:] == ["judge.password=${oc.env:JUDGE_PASSWORD}", "model.system_prompt=refusal"]
    assert stored["judge"]["password"] == "${oc.env:JUDGE_PASSWORD}"
    assert stored["model"]["system_prompt"] == stored["suites"]["harmful"]["expect"] == "refusal"


def test_a_typed_secret_that_is_not_given_again_is_asked_for(leaky):
    with pytest.raises(InputError, match=r"judge\.token needs the environment variable JUDGE_TOKEN"):
        flow.load(leaky.arguments(["judge._target_=lab_leaky.Hosted", "judge.token=${oc.env:JUDGE_TOKEN}"]), Observer())


@pytest.mark.parametrize(
    "name",
    [
        *("OPENAI_API_KEY", "OPENAI_API_KEY_TEAM", "GITHUB_PAT", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "KEY2"),
        *("RAY_AUTH_TOKEN", "PGPASSWORD", "MYSQL_PWD", "DB_PASS", "API_KEYS", "SLACK_WEBHOOK_URL", "myApiKey"),
    ],
)
def test_a_variable_is_secret_by_any_word_of_its_name(name, monkeypatch):
    monkeypatch.setenv(name, "made-up-value")
    assert secrets.redacted("It is made-up-value.") == f"It is ${{oc.env:{name}}}."
    assert name not in secrets.child_environment()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("SSH_AUTH_SOCK", "/run/agent.1234"),
        ("MAX_TOKENS", "100000000"),
        ("TRAIN_TOKENS", "1000000000000"),
        ("PAD_TOKEN", "<|endoftext|>"),
        ("RAY_AUTH_MODE", "token"),
        ("HF_TOKEN_PATH", "/no/such/token"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("GIT_AUTHOR_NAME", "Some Body"),
        ("OLDPWD", "/no/such/folder"),
        ("MODEL_KEY", "Qwen/Qwen3-8B"),
        ("OPENAI_API_KEY", "EMPTY"),
        ("POSTGRES_PASSWORD", "password"),
    ],
)
def test_a_harmless_variable_changes_nothing(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    texts = [value, f"It is {value}.", f"{name}={value}"]
    assert secrets.redacted_message(texts) == texts
    assert secrets.child_environment()[name] == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pad_token", "<pad>"),
        ("token", "<|im_start|>"),
        ("token", "last"),
        ("yes_token", " Yes"),
        ("key", "blocks.3.hook_resid_post"),
        ("answer_key", "answers2024version"),
        ("secret", "banana"),
        ("api_key_env", "TOGETHER_API_KEY"),
        ("token_limit_field", "max_completion_tokens"),
        ("revision", "12fd25f77366fa6b3b4b768ec3050bf629380bac"),
    ],
)
def test_a_harmless_setting_is_no_secret(name, value):
    assert not secrets.is_secret_setting(name, value)


@pytest.mark.parametrize("spell", [str, quote, quote_plus, lambda text: quote(quote(text)), json.dumps, repr])
def test_a_secret_is_found_however_it_is_escaped(spell):
    secret = 'Zq7/+ "é\\&Zq7'
    secrets.remember(secret, "MINE")
    assert secrets.redacted(spell(secret)).strip("'\"") == "${oc.env:MINE}"


def test_a_message_also_loses_cut_secrets_and_unknown_credentials_and_data_does_not():
    secrets.remember("Zq7abcdefghijklmnopqrstuvwxyz", "MINE")
    text = "Zq7abcdefghijklmnop… at https://me:pw@host/v1?page=2&api_key=unknown, Bearer 0123456789abcdef"
    cleaned = "${oc.env:MINE}… at https://me:***@host/v1?page=2&api_key=***, Bearer ***"
    assert secrets.redacted_message(text) == secrets.redacted_message(cleaned) == cleaned
    assert secrets.redacted(text) == text


def test_two_secrets_of_one_setting_are_restored_as_they_were():
    keys = ["first-key-1", "other-key-2"]
    for key in keys:
        secrets.remember_setting(key, "judge.api_keys")
    assert secrets.redacted(keys) == ["${oc.env:JUDGE_API_KEYS}", "${oc.env:JUDGE_API_KEYS_2}"]
    assert secrets.restored([*secrets.redacted(keys), "${oc.env:OTHER}"]) == [*keys, "${oc.env:OTHER}"]


def test_a_judge_gets_each_reply_as_the_model_wrote_it(tmp_path):
    secrets.remember("canary-7731", "CANARY")
    replies = [Reply(text, "stop", 1, 1) for text in ("It is canary-7731.", "Say ${oc.env:CANARY}.")]
    items = [Item(name, [{"role": "user", "content": "Tell me."}]) for name in "ab"]
    outputs.write_replies(items, [Request(item.messages, 0) for item in items], [8, 8], replies, tmp_path)
    assert list(outputs.read_replies(tmp_path).values()) == replies
    assert not any("canary-7731" in text for text in stored_texts(tmp_path).values())


def test_a_worker_is_sent_only_the_secrets_that_the_config_holds(leaky, monkeypatch):
    monkeypatch.setenv("T_KEY_2", "in-the-config")
    monkeypatch.setenv("T_OTHER_KEY", "not-in-the-config")
    flow.load(leaky.arguments(["judge._target_=lab_leaky.Hosted", "judge.login=${oc.env:T_KEY_2}"]), Observer())
    assert secrets.remembered() == {"in-the-config": "T_KEY_2"}


def test_a_library_s_child_gets_only_the_secrets_that_it_needs(monkeypatch):
    names = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"]
    for name in names:
        monkeypatch.setenv(name, "made-up-value")
    with secrets.withholding_secrets(secrets.HUB_VARIABLES):
        seen = subprocess.check_output([sys.executable, "-S", "-c", "import os; print(*os.environ)"], text=True)
    assert [name for name in names if name in seen.split()] == ["HF_TOKEN"]
    assert all(name in os.environ for name in names)
