"""The command that hands a results folder to others."""

from pathlib import Path
from typing import Annotated

import typer

from sweeps.cli import options, output


def bundle(
    directory: options.Directory,
    destination: Annotated[Path, typer.Argument(metavar="DEST.zip", help="A new file.")],
    replies: Annotated[bool, typer.Option("--replies", help="Add the replies and the judges' verdicts.")] = False,
    training_data: Annotated[bool, typer.Option("--training-data", help="Add the training data.")] = False,
) -> None:
    """Zip a results folder for a paper's supplement."""
    with output.messages() as terminal:
        from sweeps.results import Results
        from sweeps.sharing.bundle import write_bundle

        bundled = write_bundle(Results.open(directory), destination, replies=replies, training_data=training_data)
        for warning in bundled.warnings:
            terminal.warning(warning)
        terminal.note(bundled.summary)
