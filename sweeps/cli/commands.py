"""The subcommands. Results go to stdout; progress, warnings and errors go to stderr."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from sweeps.cli.console import Terminal
    from sweeps.report import Report
    from sweeps.report.progress import Progress

app = typer.Typer(
    help="From a Hydra config to an ablation table whose error bars can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="experiment=NAME [KEY=VALUE]... [out=DIR]", help="Hydra overrides. KEY=A,B makes a grid."),
]
Directory = Annotated[str, typer.Argument(metavar="DIR", help="A results folder.")]
ReportFormat = Annotated[Literal["terminal", "md", "json"], typer.Option("--format")]
ProgressFormat = Annotated[Literal["terminal", "json"], typer.Option("--format")]

INCOMPLETE, BAD_INPUT, INTERRUPTED = 1, 2, 130


@app.command()
def run(overrides: Overrides = None, form: ReportFormat = "terminal") -> None:
    """Compute what is missing, and print the table."""
    with _terminal("Stopped. Finished units are kept: run the same command to go on.") as terminal:
        from sweeps import flow

        report = flow.run(overrides or [], terminal)
    _print_report(report, form)
    terminal.note(f"Results are in {report.location}.")
    if report.gaps:
        raise typer.Exit(INCOMPLETE)


@app.command()
def plan(overrides: Overrides = None, form: ProgressFormat = "terminal") -> None:
    """Check a config, and show what would run and why."""
    with _terminal() as terminal:
        from sweeps import flow
        from sweeps.report.progress import Progress

        outlook = flow.plan(overrides or [], terminal)
    _print_progress(Progress(outlook.plan.record, outlook.ledger.done, reasons=outlook.reasons), form)


@app.command()
def status(directory: Directory, form: ProgressFormat = "terminal") -> None:
    """Show what is done, and what has failed."""
    with _terminal():
        from sweeps.report import Results
        from sweeps.report.progress import Progress

        results = Results.open(directory)
        progress = Progress(results.record, results.done, results.failures)
    _print_progress(progress, form)


@app.command()
def report(directory: Directory, form: ReportFormat = "terminal") -> None:
    """Print the table of a results folder."""
    with _terminal():
        from sweeps.report import Results, build_report

        built = build_report(Results.open(directory))
    _print_report(built, form)


@app.command()
def export(
    directory: Directory,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="A candidate's name, or best.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    seed: Annotated[int | None, typer.Option(help="Default: the first that finished.")] = None,
) -> None:
    """Copy a candidate's checkpoint out of a results folder."""
    with _terminal() as terminal:
        from sweeps.report import Results
        from sweeps.report.export import export

        terminal.note(export(Results.open(directory), candidate, destination, seed))


@contextmanager
def _terminal(if_stopped: str = "Stopped.") -> Iterator["Terminal"]:
    """Turns our errors into a message and an exit status, and keeps whatever libraries print off stdout."""
    from sweeps.cli.console import Terminal
    from sweeps.core.errors import InputError, SweepsError

    terminal = Terminal()
    try:
        with redirect_stdout(sys.stderr), terminal:
            yield terminal
    except SweepsError as error:
        terminal.error(str(error))
        raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else INCOMPLETE) from None
    except KeyboardInterrupt:
        terminal.note(if_stopped)
        raise typer.Exit(INTERRUPTED) from None


def _print_report(report: "Report", form: str) -> None:
    from sweeps.cli.console import show
    from sweeps.report.formats import to_json, to_markdown, to_terminal

    if form == "terminal":
        show(to_terminal(report))
    else:
        sys.stdout.write(to_json(report) if form == "json" else to_markdown(report))


def _print_progress(progress: "Progress", form: str) -> None:
    from sweeps.cli.console import show

    if form == "terminal":
        show(progress.to_terminal())
    else:
        print(json.dumps(progress.to_dict(), indent=2))
