"""The subcommands that pass or flag a checkpoint. Each exits with status 3 if it does not pass."""

from pathlib import Path
from typing import Annotated

import typer

from sweeps.cli import options
from sweeps.cli.output import KEPT, NOT_PASSED, messages, print_document

app = typer.Typer()


@app.command()
def gate(
    location: Annotated[str, typer.Argument(metavar="DIR|RECORD", help="A results folder, or a promotion record.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[checkpoint=PATH] [out=DIR]", help="With a record: what to gate.")
    ] = None,
    form: options.ReportFormat = "terminal",
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the promotion record here.")] = None,
) -> None:
    """Say which checkpoints pass the gates, and record it."""
    with messages(KEPT) as terminal:
        from sweeps.core import InputError
        from sweeps.report.promotion import keep, promote
        from sweeps.results import Results
        from sweeps.store.promotions import FILE

        if location.endswith(".json") or Path(location).is_file():
            from sweeps import flow

            results = flow.gate_again(location, overrides or [], terminal)
        elif overrides:
            raise InputError(f"{overrides[0]} goes with a record, as in: sweeps gate {location}/{FILE} checkpoint=PATH")
        else:
            results = Results.open(location)
        promotion, document = promote(results)
        terminal.note(f"The promotion record is {keep(promotion, results, record)}.")
    print_document(document, form)
    if not promotion.promoted:
        raise typer.Exit(NOT_PASSED)


@app.command()
def replay(
    overrides: Annotated[
        list[str], typer.Argument(metavar="responses=FILE model.name=PATH decoding.temperature=T [KEY=VALUE]...")
    ],
    form: options.ReportFormat = "terminal",
) -> None:
    """Test whether a checkpoint could have written a file."""
    with messages() as terminal:
        from sweeps import grading

        document = grading.replay_file(overrides, terminal)
    print_document(document, form)
    if document.data["flagged"]:
        raise typer.Exit(NOT_PASSED)
