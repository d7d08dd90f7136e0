"""The commands that work on a file of replies that were made elsewhere."""

from typing import Annotated

import typer

from sweeps.cli import options, output


def grade(
    overrides: Annotated[list[str], typer.Argument(metavar="suite=NAME responses=FILE [judge=NAME] [KEY=VALUE]...")],
    form: options.ReportFormat = "terminal",
    compare: options.Compare = None,
    by: options.By = None,
    fixed_items: options.FixedItems = False,
    any_of: options.AnyOf = None,
    all_of: options.AllOf = None,
    derived: options.Derived = None,
    full: options.Full = False,
) -> None:
    """Score replies that were made elsewhere."""
    with output.messages() as terminal:
        from sweeps import grading
        from sweeps.stats import Question

        question = Question(
            compare, by or (), fixed_items, any_of=any_of or (), all_of=all_of or (), derived=derived or ()
        )
        document = grading.grade_file(overrides, question, terminal)
    output.print_document(document, form, full=full)


def audit_judge(
    overrides: Annotated[list[str], typer.Argument(metavar="judge=NAME labels=FILE [KEY=VALUE]...")],
    form: options.ReportFormat = "terminal",
) -> None:
    """Check a judge against labelled replies."""
    with output.messages() as terminal:
        from sweeps import grading

        document = grading.audit_file(overrides, terminal)
    output.print_document(document, form)


def replay(
    overrides: Annotated[
        list[str], typer.Argument(metavar="responses=FILE model.name=PATH decoding.temperature=T [KEY=VALUE]...")
    ],
    form: options.ReportFormat = "terminal",
) -> None:
    """Test whether a checkpoint could have written a file."""
    with output.messages() as terminal:
        from sweeps import grading

        document = grading.replay_file(overrides, terminal)
    output.print_document(document, form)
    if document.data["flagged"]:
        raise typer.Exit(output.NOT_PASSED)
