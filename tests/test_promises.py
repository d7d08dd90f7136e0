"""What a release promises: its public surface stays, and its results folders open."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
import typer

import sweeps
import sweeps.core.weights
from sweeps.cli.catalog import every_class
from sweeps.cli.commands import app
from sweeps.config.compose import Composer
from sweeps.core import Settings
from sweeps.loaded import Loaded, Planned, Previewed, Reported
from sweeps.primitives.settings import target_of
from tests.commands import sweeps as command

FIXTURES = Path(__file__).with_name("fixtures")


def surface(*, inherited=False):
    """A line for each thing that a program can rely on. A setting is under the class that defines it."""

    def parameters(name, function):
        yield name
        for place, one in enumerate(inspect.signature(function).parameters.values()):
            where = f"#{place}" if one.kind is one.POSITIONAL_OR_KEYWORD else one.kind.name.lower()
            yield f"{name}({one.name}) {where}{' required' * (one.default is one.empty)}"

    def members(name, cls):
        yield name
        for own, member in vars(cls).items():
            if not own.startswith(("_", "model_")):
                function = getattr(member, "__func__", member)
                yield from parameters(f"{name}.{own}", function) if inspect.isfunction(function) else [f"{name}.{own}"]
        if dataclasses.is_dataclass(cls):
            yield from parameters(name, cls)
        if issubclass(cls, Settings):
            yield from (f"{name}.{field}" for field in cls.model_fields)

    for module in (sweeps, sweeps.core, sweeps.core.weights):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing) and thing.__module__.startswith("sweeps"):
                yield from members(name, thing)
            else:
                yield from parameters(name, thing) if inspect.isfunction(thing) else [name]
    returned = {"load": Loaded, "grade": Reported, "plan": Planned, "preview": Previewed}
    for function, cls in [*returned.items(), ("load", Reported)]:
        yield from members(f"sweeps.{function}()", cls)
    for name, one in typer.main.get_command(app).commands.items():
        for parameter in one.params:
            hint = get_type_hints(inspect.unwrap(one.callback)).get(parameter.name)
            options = get_args(hint) if get_origin(hint) is Literal else [""]
            yield from (f"sweeps {name} {flag} {option}".strip() for flag in parameter.opts for option in options)
    groups = Composer(Path("no such folder")).groups
    yield from (f"{group}={option}" for group, options in groups.items() for option in options)
    for cls in every_class(groups):
        owner = cls.__name__ if cls.__module__.startswith("sweeps.") else target_of(cls)
        own = (name for name in cls.model_fields if inherited or name in cls.__annotations__)
        yield from (f"config {owner}: {name}" for name in ("_target_",) * (owner != cls.__name__) + tuple(own))


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set((FIXTURES / "public_surface.txt").read_text().splitlines()), set(surface())
    still_works = {line + end for line in surface(inherited=True) for end in ("", " required")}
    assert not pinned - still_works, "a release has these, so they must stay"
    added = "\n".join(sorted(now - pinned))
    assert not added, f"if these are meant to be public for good, add them to public_surface.txt:\n{added}"


@pytest.mark.parametrize(
    ("archive", "name"), [("format-1.zip", "gated"), ("format-1.zip", "searched"), ("release-0.1.0.zip", "real")]
)
def test_a_folder_of_format_1_opens_whole_and_needs_no_unit_again(archive, name, project):
    """The archives must never be made anew."""
    shutil.unpack_archive(FIXTURES / archive, project.folder)
    [stored] = (json.loads(file.read_text()) for file in project.folder.glob(f"{name}/runs/*/report.json"))
    loaded = sweeps.load(name)
    assert not loaded.to_dict()["incomplete"]
    for part in ("estimates", "comparisons", "gates"):
        for then, now in zip(stored[part], loaded.to_dict()[part], strict=True):
            kept = {key: value for key, value in then.items() if not isinstance(value, dict | list)}
            assert {key: now[key] for key in kept} == pytest.approx(kept)
    assert loaded.to_dict().get("selection") == stored.get("selection")
    assert (len(loaded.replies) > 0, len(loaded.training) > 0) == (name != "searched", True)
    assert command("export", name, "best", "exported").exit_code == 0
    assert "Everything is in use." in command("clean", name).stderr
    assert project.todo(f"experiment={name}", f"out={name}") == {}
