"""The subcommands that judge, and neither train nor generate."""

from typing import Annotated

import typer

from sweeps.cli import options
from sweeps.cli.output import KEPT, messages, print_document, print_results

app = typer.Typer()


@app.command()
def regrade(
    directory: options.Directory,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[judge=NAME] [KEY=VALUE]...")] = None,
    form: options.ReportFormat = "terminal",
    full: options.Full = False,
) -> None:
    """Judge stored replies with another judge or more passes."""
    with messages(KEPT) as terminal:
        from sweeps import flow
        from sweeps.report import save_report

        report = save_report(flow.regrade(directory, overrides or [], terminal))
    print_results(report, form, directory, full=full)


@app.command()
def grade(
    overrides: Annotated[list[str], typer.Argument(metavar="suite=NAME responses=FILE [judge=NAME] [KEY=VALUE]...")],
    form: options.ReportFormat = "terminal",
    compare: options.Compare = None,
    by: options.By = None,
    fixed_items: options.FixedItems = False,
    full: options.Full = False,
) -> None:
    """Score replies that were made elsewhere."""
    with messages() as terminal:
        from sweeps import grading
        from sweeps.stats import Question

        document = grading.grade_file(overrides, Question(compare, by or (), fixed_items), terminal)
    print_document(document, form, full=full)


@app.command()
def audit_judge(
    overrides: Annotated[list[str], typer.Argument(metavar="judge=NAME labels=FILE [KEY=VALUE]...")],
    form: options.ReportFormat = "terminal",
) -> None:
    """Check a judge against labelled replies."""
    with messages() as terminal:
        from sweeps import grading

        document = grading.audit_file(overrides, terminal)
    print_document(document, form)
