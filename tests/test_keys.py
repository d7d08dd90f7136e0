"""A unit's key holds what changes its result, and does not depend on how the code is arranged."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

from sweeps.cli.catalog import every_class
from sweeps.config.compose import Composer
from sweeps.core import Example, Examples, Since
from sweeps.primitives.settings import Component, find_target, target_of
from tests.archives import unpack
from tests.models import user
from tests.unit_keys import keys_of, plan_of
from trainers.lora import LoraTrainer

FIXTURES = Path(__file__).with_name("fixtures")
BUILT_IN = [
    cls
    for cls in every_class(Composer(Path("no such folder")).groups)
    if issubclass(cls, Component) and not inspect.isabstract(cls)
]


def test_every_built_in_component_has_the_pinned_keys_and_seeds(project):
    unpack("real", project)
    used = {"evaluators.engines.auto.AutoEngine", "trainers.files.Files"}  # keyed by their choice and their content
    used |= {"trainers.activations.files.ActivationFiles", "trainers.gateway.GatewayEpisodes"}
    for experiment, pinned in json.loads((FIXTURES / "unit_keys.json").read_text()).items():
        plan = plan_of(experiment)
        assert keys_of(plan) == pinned
        for settings in plan.record.settings.values():
            used |= {value for name, value in settings.items() if name.endswith("_target_")}
    assert used <= set(map(target_of, BUILT_IN))
    assert len(used) == 38


@pytest.mark.parametrize("cls", BUILT_IN)
def test_a_built_in_component_names_itself_by_a_path_that_imports_it(cls):
    assert find_target(target_of(cls), Component) is cls


def test_a_moved_class_keeps_its_key_and_a_subclass_gets_its_own():
    class Moved(LoraTrainer):
        keyed_as = "trainers.lora.LoraTrainer"

    class Mine(Moved):
        pass

    assert Moved().to_config(keyed_only=True) == LoraTrainer().to_config(keyed_only=True)
    assert Mine().to_config(keyed_only=True)["_target_"].endswith(".Mine")


def test_a_new_setting_is_in_the_key_only_away_from_the_value_that_old_units_had():
    class Later(LoraTrainer):
        keyed_as = target_of(LoraTrainer)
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
