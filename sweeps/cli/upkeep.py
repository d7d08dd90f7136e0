"""The subcommands that look after a machine and a results folder."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from sweeps.cli import options
from sweeps.cli.output import BAD_INPUT, messages

app = typer.Typer()


@app.command()
def doctor(overrides: options.Overrides = None, form: options.ProgressFormat = "terminal") -> None:
    """Check the machine, cluster, store, models and judges."""
    with messages() as terminal:
        from sweeps.config.modules import find_own_modules
        from sweeps.doctor import examine
        from sweeps.report.text import printable

        find_own_modules(terminal.warning)
        checks = list(examine(overrides or []))
    if form == "json":
        print(json.dumps({"checks": list(map(asdict, checks))}, indent=2))
    else:
        width = max(len(one.name) for one in checks)
        print(*(printable(f"{'ok ' if f.ok else 'BAD'}  {f.name:{width}}  {f.detail}") for f in checks), sep="\n")
    if not all(one.ok for one in checks):
        raise typer.Exit(BAD_INPUT)


@app.command()
def clean(
    directory: options.Directory,
    yes: Annotated[bool, typer.Option("--yes", help="Remove them without asking.")] = False,
) -> None:
    """List the units that are no longer used, then remove them."""
    with messages():
        from sweeps.core.errors import counted
        from sweeps.report.text import printable
        from sweeps.results import Results
        from sweeps.store.cleaning import find_unused, remove

        run = Results.open(directory).run
        unused = find_unused(run)
    for one in unused:
        print(printable(f"{one.size_bytes / 1e6:10,.1f} MB  {one.path}  ({one.reason})"))
    total = f"{counted(len(unused), 'folder')}, {sum(one.size_bytes for one in unused) / 1e6:,.1f} MB"
    agreed = yes or (bool(unused) and sys.stdin.isatty() and typer.confirm(f"Remove {total}?", err=True))
    with messages() as terminal:
        if unused and agreed:
            remove(run, unused)
            terminal.note(f"Removed {total}.")
        else:
            terminal.note(f"Nothing was removed. --yes removes {total}." if unused else "Everything is in use.")
