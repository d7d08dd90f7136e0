"""The commands that plan or run a sweep."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from sweeps.cli import options, output

_SHOWN_IN_A_TERMINAL = 2


def run(
    overrides: options.Overrides = None,
    form: options.ReportFormat = "terminal",
    full: options.Full = False,
    objective: options.Objective = None,
    constraints: options.Constraints = None,
    margins: options.Margins = None,
    share_seed_noise: options.ShareSeedNoise = True,
    multirun: options.Multirun = False,
    cfg: options.Cfg = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="DIR", help="Repeat this results folder or bundle, in out=DIR.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --from: run its code without asking.")] = False,
) -> None:
    """Compute what is missing, and print the table."""
    if cfg and source:
        raise typer.BadParameter("a results folder's config is in its runs/*/config.yaml.", param_hint="--cfg")
    if cfg:
        output.print_config(overrides or [])
        return
    with output.messages(output.KEPT) as terminal:
        from sweeps import flow
        from sweeps.cli.flags import as_overrides

        asked = as_overrides(objective, constraints, margins, share_seed_noise)
        arguments = [*(overrides or []), *asked]
        if source:
            results, report, against = flow.repeat(
                source, arguments, terminal, lambda: yes or terminal.agrees("Run it?")
            )
        else:
            results, report = flow.run(arguments, terminal)
            against = None
    output.print_results(report, form, results.run.folder.location, full=full, ending=against)


def plan(
    overrides: options.Overrides = None,
    form: options.ProgressFormat = "terminal",
    probe: Annotated[bool, typer.Option("--probe", help="Time a little of the work that was never timed.")] = False,
    multirun: options.Multirun = False,
    cfg: options.Cfg = None,
) -> None:
    """Check a config, and show what would run, why, and at what cost."""
    if cfg:
        output.print_config(overrides or [])
        return
    with output.messages() as terminal:
        from sweeps import flow

        progress = flow.progress_of(flow.plan(overrides or [], terminal, probe=probe))
    output.print_progress(progress, form)


def preview(
    overrides: options.Overrides = None,
    form: options.ProgressFormat = "terminal",
    limit: Annotated[
        int | None, typer.Option(min=1, help="Rows of each group and suite. Default: 2, or all as JSON.")
    ] = None,
    candidate: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that is trained.")] = None,
    multirun: options.Multirun = False,
) -> None:
    """Show training rows and prompts as the model gets them."""
    with output.messages() as terminal:
        from rich.console import Console

        from sweeps.cli.console import show
        from sweeps.cli.previewing import preview

        if limit is None and form != "json":
            limit = _SHOWN_IN_A_TERMINAL
        shown = preview(overrides or [], candidate, limit, terminal)
    if form == "json":
        print(json.dumps(shown.to_dict(), indent=2))
    else:
        console = Console()
        show(shown.to_terminal(has_colour=console.color_system is not None and not console.no_color))
    for warning in shown.warnings:
        terminal.warning(warning)


def confirm(
    directory: options.Directory,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The one that was picked.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]... [out=DIR]")] = None,
    form: options.ReportFormat = "terminal",
    full: options.Full = False,
    objective: options.Objective = None,
    constraints: options.Constraints = None,
    margins: options.Margins = None,
) -> None:
    """Train one candidate on new seeds, and test it alone. The results go to DIR-confirmed."""
    with output.messages(output.KEPT) as terminal:
        from sweeps import flow
        from sweeps.cli.flags import as_overrides

        asked = as_overrides(objective, constraints, margins, share_seed_noise=True)
        results, report = flow.confirm(directory, candidate, [*(overrides or []), *asked], terminal)
    output.print_results(report, form, results.run.folder.location, full=full)


def regrade(
    directory: options.Directory,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[judge=NAME] [KEY=VALUE]...")] = None,
    form: options.ReportFormat = "terminal",
    full: options.Full = False,
) -> None:
    """Judge stored replies with another judge or more passes."""
    with output.messages(output.KEPT) as terminal:
        from sweeps import flow

        _, report = flow.regrade(directory, overrides or [], terminal)
    output.print_results(report, form, directory, full=full)


def gate(
    location: Annotated[str, typer.Argument(metavar="DIR|RECORD", help="A results folder, or a promotion record.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[checkpoint=PATH] [out=DIR]", help="With a record: what to gate.")
    ] = None,
    form: options.ReportFormat = "terminal",
    record: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the promotion record here.")] = None,
) -> None:
    """Say which checkpoints pass the gates, and record it."""
    with output.messages(output.KEPT) as terminal:
        from sweeps.core import InputError
        from sweeps.report.views.promotion import keep, promote
        from sweeps.results import Results
        from sweeps.store.promotions import FILE

        if location.endswith(".json") or Path(location).is_file():
            from sweeps import flow

            results = flow.gate_again(location, overrides or [], terminal)
        elif overrides:
            example = f"sweeps gate {shlex.quote(f'{location}/{FILE}')} checkpoint=PATH"
            raise InputError(f"{overrides[0]} goes with a record, as in: {example}")
        else:
            results = Results.open(location)
        promotion, document = promote(results)
        terminal.note(f"The promotion record is {keep(promotion, results, record)}.")
    output.print_document(document, form)
    if not promotion.promoted:
        raise typer.Exit(output.NOT_PASSED)
