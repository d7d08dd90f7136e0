"""The subcommands for finding one's way in."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from sweeps.cli.output import messages, print_document

app = typer.Typer()


@app.command()
def init(directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="Default: this folder.")] = Path()) -> None:
    """Write a small project to edit."""
    with messages() as terminal:
        from sweeps.config.template import write_project

        written = write_project(directory)
        terminal.note(f"Wrote {', '.join(written)}.")
        enter = "" if directory == Path() else f"cd {shlex.quote(str(directory))} && "
        terminal.note(f"Run it with: {enter}sweeps run experiment=mine")


@app.command("list")
def list_(
    name: Annotated[
        str | None, typer.Argument(metavar="[KEY|GROUP=NAME|all]", help="As in repeats, or trainer=lora.")
    ] = None,
    form: Annotated[Literal["terminal", "md", "json"], typer.Option("--format")] = "terminal",
) -> None:
    """Show experiments and components, or the settings of one."""
    with messages() as terminal:
        from sweeps.catalog import catalog
        from sweeps.config.modules import find_own_modules

        find_own_modules(terminal.warning)
        document = catalog(name)
    print_document(document, form)
