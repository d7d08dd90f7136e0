"""The commands that look after the files of a results folder."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sweeps.cli import options, output


def export(
    directory: options.Directory,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="A candidate's name, or best.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    seed: Annotated[int | None, typer.Option(help="Default: the first that finished.")] = None,
    step: Annotated[int | None, typer.Option(help="Default: the last, or for best the best.")] = None,
    objective: options.Objective = None,
    constraints: options.Constraints = None,
) -> None:
    """Copy out a candidate's checkpoint, with a model card."""
    with output.messages() as terminal:
        from sweeps.exporting import export
        from sweeps.results import Results
        from sweeps.stats import Question

        question = Question(objective=objective, constraints=constraints or ())
        terminal.note(export(Results.open(directory), candidate, destination, seed, step, question))


def keep(
    directory: options.Directory,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="The edited files, as `plan` names them.")],
) -> None:
    """Declare that an edit of a plug-in changes no result."""
    with output.messages() as terminal:
        from sweeps import flow

        for sentence in flow.keep(directory, files, terminal):
            terminal.note(sentence)


def verify(directory: options.Directory) -> None:
    """Check every file of a results folder against its checksum."""
    with output.messages() as terminal:
        from sweeps.core import counted
        from sweeps.primitives.text import printable
        from sweeps.store import Folder
        from sweeps.store.upkeep import verify_folder

        checked = verify_folder(Folder(directory))
    for damage in checked.damage:
        print(printable(damage))
    freed = f" The checkpoints of {checked.freed:,} were deleted, and their scores are kept." if checked.freed else ""
    if not checked.damage:
        terminal.note(f"All {counted(checked.attempts, 'stored unit')} are whole.{freed}")
        return
    terminal.note(f"{counted(len(checked.damage), 'problem')}. The next run computes again what it needs.{freed}")
    raise typer.Exit(output.INCOMPLETE)


def clean(
    directory: options.Directory,
    yes: Annotated[bool, typer.Option("--yes", help="Remove them without asking.")] = False,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Also the checkpoints that cannot be the best. Their scores stay.")
    ] = False,
    objective: options.Objective = None,
    constraints: options.Constraints = None,
) -> None:
    """List the units that are no longer used, then remove them."""
    with output.messages() as terminal:
        from sweeps.core import counted
        from sweeps.primitives.text import printable
        from sweeps.results import Results
        from sweeps.store.upkeep import find_spare_checkpoints, find_unused, remove

        results = Results.open(directory)
        run = results.run
        unused = find_unused(run)
        if checkpoints:
            from sweeps.results.decision import NoWinnerError, decide
            from sweeps.stats import Question

            try:
                decision = decide(results, Question(objective=objective, constraints=constraints or ()))
                unused += find_spare_checkpoints(run, decision.in_the_running)
            except NoWinnerError as error:
                terminal.warning(f"every checkpoint is kept, since {error}")
    for entry in unused:
        print(printable(f"{entry.size_bytes / 1e6:10,.1f} MB  {entry.path}  ({entry.reason})"))
    total = f"{counted(len(unused), 'folder')}, {sum(entry.size_bytes for entry in unused) / 1e6:,.1f} MB"
    agreed = yes
    if unused and not yes and sys.stdin.isatty():
        agreed = typer.confirm(f"Remove {total}?", err=True)
    with output.messages() as terminal:
        if not unused:
            terminal.note("Everything is in use.")
        elif agreed:
            remove(run, unused)
            terminal.note(f"Removed {total}.")
        else:
            terminal.note(f"Nothing was removed. --yes removes {total}.")
