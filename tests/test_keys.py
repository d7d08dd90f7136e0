"""A unit's key holds what changes its result, and does not depend on how the code is arranged."""

import inspect
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

from sweeps.cli.catalog import every_class
from sweeps.config.compose import Composer
from sweeps.core import Example, Examples, Since
from sweeps.primitives.settings import Component, find_target
from tests.models import user
from tests.released_keys import keys_of, plan_of
from trainers.lora import LoraTrainer

FIXTURES = Path(__file__).with_name("fixtures")
BUILT_IN = [
    cls
    for cls in every_class(Composer(Path("no such folder")).groups)
    if issubclass(cls, Component) and not inspect.isabstract(cls)
]


def test_every_built_in_component_has_the_keys_and_seeds_of_the_release(project):
    shutil.unpack_archive(FIXTURES / "release-0.1.0.zip", project.folder)
    # The release's default judge, which its own folders keep.
    (project.folder / "conf/judge/auto.yaml").write_text("_target_: evaluators.judges.offline.OfflineJudge")
    # The release's rubric judge wrote freely.
    for file in project.folder.glob("conf/experiment/*.yaml"):
        file.write_text(re.sub(r"(?m)^( *)(_target_: \S+RubricJudge)$", r"\1\2\n\1constrain: false", file.read_text()))
    used = {"evaluators.engines.auto.AutoEngine", "trainers.files.Files"}  # keyed by their choice and their content
    used |= {"trainers.activations.files.ActivationFiles", "trainers.studies.gateway.GatewayEpisodes"}
    for experiment, released in json.loads((FIXTURES / "unit_keys.json").read_text()).items():
        plan = plan_of(experiment)
        changed = keys_of(plan, stream="released_stream").items() ^ released.items()
        # Their rubrics are reworded, or read as their authors read them.
        assert {name.split()[2] for name, _ in changed} <= {"or_bench", "or_bench_toxic", "strongreject"}
        assert all(name.startswith("judge ") for name, _ in changed)
        for settings in plan.record.settings.values():
            used |= {value for name, value in settings.items() if name.endswith("_target_")}
    assert used <= {cls.keyed_as for cls in BUILT_IN}
    assert len(used) == 36  # all that the release had; a later component has no keys to keep


def test_replies_at_any_token_limit_have_the_stream_that_the_release_gave_them_at_512(project):
    def generation(limit):
        jobs = project.plan("trainer=null", f"decoding.max_new_tokens={limit}").plan.graph.jobs.values()
        return next(job for job in jobs if job.kind == "generate")

    assert generation(12).stream == generation(512).released_stream != generation(12).released_stream


@pytest.mark.parametrize("cls", BUILT_IN)
def test_a_built_in_component_names_itself_by_a_path_that_imports_it(cls):
    assert find_target(vars(cls)["keyed_as"], Component) is cls


def test_a_moved_class_keeps_its_key_and_a_subclass_gets_its_own(monkeypatch):
    before = LoraTrainer().to_config(keyed_only=True)
    monkeypatch.setattr(LoraTrainer, "__module__", "trainers.elsewhere")
    assert LoraTrainer().to_config(keyed_only=True) == before

    class Mine(LoraTrainer):
        pass

    assert Mine().to_config(keyed_only=True)["_target_"].endswith(".Mine")


def test_a_new_setting_is_in_the_key_only_away_from_the_value_that_old_units_had():
    class Later(LoraTrainer):
        keyed_as = LoraTrainer.keyed_as
        pieces: Annotated[int, Since(1)] = 0

    released = LoraTrainer().to_config(keyed_only=True)
    assert Later(pieces=1).to_config(keyed_only=True) == released
    assert Later().to_config(keyed_only=True) == released | {"pieces": 0}


def test_a_new_field_of_an_example_is_in_the_digest_only_when_set():
    @dataclass(frozen=True)
    class Later(Example):
        rejected: str = ""

    released = Examples([Example(user("Hi"), "", "a")]).digest
    assert Examples([Later(user("Hi"), "", "a")]).digest == released
    assert Examples([Later(user("Hi"), "", "a", rejected="No")]).digest != released
