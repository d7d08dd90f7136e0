"""The commands that help before a first sweep."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from sweeps.cli import options, output


def init(directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="Default: this folder.")] = Path()) -> None:
    """Write a small project to edit."""
    with output.messages() as terminal:
        from sweeps.config.user_files import write_project

        written = write_project(directory)
        terminal.note(f"Wrote {', '.join(written)}.")
        folder = f"./{directory}" if str(directory).startswith("-") else str(directory)
        enter = "" if directory == Path() else f"cd {shlex.quote(folder)} && "
        terminal.note(f"For a safety sweep, which needs no code: {enter}sweeps run experiment=my_safety")
        terminal.note(f"For one with a suite and a trainer of your own: {enter}sweeps run experiment=mine")


def list_choices(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[KEY|GROUP=NAME|all]", help="As in repeats, trainer=lora or _target_=my.Class."),
    ] = None,
    form: Annotated[Literal["terminal", "md", "json"], typer.Option("--format")] = "terminal",
) -> None:
    """Show experiments and components, or the settings of one."""
    with output.messages() as terminal:
        from sweeps.cli.catalog import catalog
        from sweeps.config import find_own_modules

        find_own_modules(terminal.warning)
        document = catalog(name)
    output.print_document(document, form)


def doctor(
    overrides: options.Overrides = None,
    form: options.ProgressFormat = "terminal",
    quick: Annotated[bool, typer.Option("--quick", help="Do not train, generate or judge.")] = False,
) -> None:
    """Check the machine, and try each kind of work on it."""
    with output.messages() as terminal:
        from sweeps.cli.doctor import examine
        from sweeps.config import find_own_modules
        from sweeps.primitives.text import printable

        find_own_modules(terminal.warning)
        checks = examine(overrides or [], terminal, does_work=not quick)
    if form == "json":
        print(json.dumps({"checks": list(map(asdict, checks))}, indent=2))
    else:
        width = max(len(check.name) for check in checks)
        for check in checks:
            mark = "ok " if check.ok else "BAD"
            print(printable(f"{mark}  {check.name:{width}}  {check.detail}"))
    if not all(check.ok for check in checks):
        raise typer.Exit(output.BAD_INPUT)
