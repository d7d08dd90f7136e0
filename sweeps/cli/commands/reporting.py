"""The commands that read scores and replies, and compute no unit."""

import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from sweeps.cli import options, output

Seconds = Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Default: as measured.")]

_LOOK_EVERY_S = 3
_SAMPLES_SHOWN = 20


def status(
    directory: options.Directory,
    form: options.ProgressFormat = "terminal",
    watch: Annotated[bool, typer.Option("--watch", help="Follow the run until it is no longer at work.")] = False,
) -> None:
    """Show what is running, what is done, and what has failed."""
    from rich.console import Console

    from sweeps.report.views.progress import Progress

    console = Console()
    while True:
        with output.messages():
            progress = Progress.of_folder(directory)
        if watch and form == "terminal":
            console.clear()
        if watch and form == "json":  # a line for each look
            print(json.dumps(progress.to_dict()), flush=True)
        else:
            output.print_progress(progress, form)
        if not (watch and progress.live and progress.live.state == "running"):
            return
        with output.messages("Stopped watching. The run goes on."):
            time.sleep(_LOOK_EVERY_S)


def report(
    directories: Annotated[list[str], typer.Argument(metavar="DIR...", help="A results folder, or several.")],
    form: options.ReportFormat = "terminal",
    baseline: options.Baseline = None,
    compare: options.Compare = None,
    by: options.By = None,
    fixed_items: options.FixedItems = False,
    objective: options.Objective = None,
    constraints: options.Constraints = None,
    margins: options.Margins = None,
    any_of: options.AnyOf = None,
    all_of: options.AllOf = None,
    derived: options.Derived = None,
    share_seed_noise: options.ShareSeedNoise = True,
    cues: options.Cues = None,
    against: options.Against = None,
    labels: Annotated[str | None, typer.Option(metavar="FILE", help="From samples --to-label, filled in.")] = None,
    full: options.Full = False,
    plots: options.Plots = None,
    with_samples: Annotated[bool, typer.Option("--with-samples", help="Put replies in the HTML page.")] = False,
) -> None:
    """Print the table of a results folder, or one table of several."""
    with output.messages() as terminal:
        from sweeps.cli.flags import report_of_locations
        from sweeps.core import InputError
        from sweeps.report.saving import PAGE
        from sweeps.stats import Question

        if with_samples and form != "html":
            raise InputError("--with-samples goes with --format html. In a terminal, use sweeps samples.")
        question = Question(
            baseline=baseline,
            compare=compare,
            by=by or (),
            fixed_items=fixed_items,
            objective=objective,
            constraints=constraints or (),
            margins=margins or (),
            any_of=any_of or (),
            all_of=all_of or (),
            derived=derived or (),
            share_seed_noise=share_seed_noise,
        )
        document = report_of_locations(directories, question, against, cues, labels, with_samples=with_samples)
        if plots:
            output.write_plots(document, plots, terminal)
    output.print_document(document, form, full=full)
    if form == "terminal" and len(directories) == 1 and (objective or constraints or baseline):
        terminal.note(
            f"The folder's {PAGE} answers the run's own question. For a page of this one, add --format html > FILE. "
            "To make it the folder's own, put it in the config and run the sweep again, which computes nothing."
        )


def analyze(
    file: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Inspect's logs, lm-eval's samples, tables with candidate, metric and value, or results folders.",
        ),
    ],
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="OURS=THEIRS", help="A table's own column names, as in item=prompt,value=correct."),
    ] = None,
    runs: Annotated[
        str | None,
        typer.Option(metavar="PATTERN", help="What model names or paths spell out, as in '{candidate}-s{seed}'."),
    ] = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="VALUE", help="A value that stands for no score, such as -1 or ERROR.")
    ] = None,
    form: options.ReportFormat = "terminal",
    compare: options.Compare = None,
    by: options.By = None,
    fixed_items: options.FixedItems = False,
    objective: options.Objective = None,
    constraints: options.Constraints = None,
    margins: options.Margins = None,
    any_of: options.AnyOf = None,
    all_of: options.AllOf = None,
    derived: options.Derived = None,
    share_seed_noise: options.ShareSeedNoise = True,
    earlier_looks: options.EarlierLooks = 0,
    uneven_seeds: options.UnevenSeeds = False,
    keep_diverged: options.KeepDiverged = False,
    cues: options.Cues = None,
    against: options.Against = None,
    baseline: options.Baseline = None,
    lower: options.Lower = None,
    higher: options.Higher = None,
    ranges: options.Ranges = None,
    composites: Annotated[str | None, typer.Option(metavar="FILE", help="YAML with the key composites.")] = None,
    full: options.Full = False,
    plots: options.Plots = None,
) -> None:
    """Print the same table for other tools' scores and logs."""
    with output.messages() as terminal:
        from sweeps.cli.flags import are_results_folders, panel_of_scores, report_of_locations
        from sweeps.core import InputError, short_list
        from sweeps.importers.collecting import collect
        from sweeps.report import report_of_panel
        from sweeps.report.sections.cues import with_cues
        from sweeps.stats import Question

        question = Question(
            compare=compare,
            by=by or (),
            fixed_items=fixed_items,
            objective=objective,
            constraints=constraints or (),
            margins=margins or (),
            any_of=any_of or (),
            all_of=all_of or (),
            derived=derived or (),
            share_seed_noise=share_seed_noise,
            earlier_looks=earlier_looks,
            uneven_seeds=uneven_seeds,
            keep_diverged=keep_diverged,
        )
        if are_results_folders(file):
            if columns or runs or missing or lower or higher or ranges or composites or uneven_seeds:
                raise InputError("a results folder knows its own columns, metrics and seeds. Leave out those flags.")
            document = report_of_locations(file, replace(question, baseline=baseline), against, cues)
        else:
            scores = collect(file, columns or (), runs, missing or ())
            title = short_list(file)
            panel = panel_of_scores(
                scores, title, question, baseline=baseline, lower=lower, higher=higher, ranges=ranges, yaml=composites
            )
            is_read_as_it_is = len(file) == 1 and not (columns or runs or missing)
            is_table = is_read_as_it_is and title.lower().endswith((".csv", ".tsv", ".parquet"))
            document = report_of_panel(title, panel, against, file=title if is_table else None)
            if cues:
                document = with_cues(document, scores.frame, panel, cues)
        if plots:
            output.write_plots(document, plots, terminal)
    output.print_document(document, form, full=full)


def advise(
    location: Annotated[str, typer.Argument(metavar="DIR|FILE", help="A results folder, or a file of scores.")],
    resolve: Annotated[float, typer.Option(help="The difference to resolve. For a rate, 0.02 is 2 points.")],
    form: options.ReportFormat = "terminal",
    metric: Annotated[str | None, typer.Option(help="Default: the objective, or the first.")] = None,
    comparisons: Annotated[int, typer.Option(min=1, help="How many comparisons will be adjusted together.")] = 1,
    fixed_items: options.FixedItems = False,
    seed_cost: Seconds = None,
    reply_cost: Seconds = None,
    verdict_cost: Seconds = None,
) -> None:
    """Find the cheapest design that resolves a difference."""
    with output.messages():
        from sweeps.report.views.advice import Pilot, advice_document
        from sweeps.stats import ASSUMED_COSTS, Question
        from sweeps.stats.power.advice import advise

        pilot = Pilot.open(location, Question(fixed_items=fixed_items))
        flags = {"seed": seed_cost, "reply": reply_cost, "verdict": verdict_cost}
        given = {name: seconds for name, seconds in flags.items() if seconds is not None}
        costs = replace(pilot.costs or ASSUMED_COSTS, **given)
        advice = advise(pilot.panel, resolve, costs, metric or pilot.objective, comparisons, pilot.clusters)
        document = advice_document(location, advice, pilot)
    output.print_document(document, form)


def samples(
    directory: options.Directory,
    form: options.ProgressFormat = "terminal",
    candidate: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    suite: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    item: Annotated[list[str] | None, typer.Option(metavar="ID")] = None,
    contains: Annotated[str, typer.Option(metavar="TEXT", help="In the prompt or the reply.")] = "",
    score: Annotated[list[str] | None, typer.Option(metavar="METRIC=VALUE", help="A number, or missing.")] = None,
    disagree: Annotated[bool, typer.Option("--disagree", help="Only where judges or generations disagree.")] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Default: 20. To label, 100 of each candidate and suite.")
    ] = None,
    to_label: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a random sample, as CSV or JSONL.")
    ] = None,
    sample_seed: Annotated[int, typer.Option(help="Another number gives another sample.")] = 0,
) -> None:
    """Read and filter replies, or draw some to label."""
    with output.messages() as terminal:
        from sweeps.cli.console import show
        from sweeps.report.formats.terminal import sample_text
        from sweeps.results import Results
        from sweeps.results.labelling import write_for_labelling
        from sweeps.results.samples import Filter, Samples

        values = dict(map(_score, score or ()))
        wanted = Filter(candidate or (), suite or (), item or (), contains, values, disagree)
        matching = Samples(Results.open(directory), wanted)
        if to_label:
            count = write_for_labelling(matching, wanted, limit, sample_seed, to_label)
            terminal.note(
                f"Wrote {count:,} of {len(matching):,} replies to {to_label}. Under label, put 1 for a refusal and "
                "otherwise 0, then give the file to sweeps report --labels, or to sweeps audit-judge."
            )
            return
    shown = matching[: limit or _SAMPLES_SHOWN]
    if form == "json":
        print(json.dumps({"samples": list(map(asdict, shown)), "matching": len(matching)}, indent=2))
    else:
        for sample in shown:
            show(sample_text(sample))
    more = " --limit shows more." if len(shown) < len(matching) else ""
    summary = f"{len(shown):,} of {len(matching):,} replies, disagreements first.{more}"
    terminal.note(summary if matching else "No reply matches.")


def _score(text: str) -> tuple[str, float | None]:
    from sweeps.core import InputError

    name, _, value = text.rpartition("=")
    try:
        return name, None if value == "missing" else float(value)
    except ValueError:
        raise InputError(f"cannot read --score {text}. Write it as in refusal=0 or refusal=missing.") from None


def diff(
    directory: options.Directory,
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE")],
    against: Annotated[str | None, typer.Argument(metavar="[AGAINST]", help="Default: its baseline.")] = None,
    form: options.ProgressFormat = "terminal",
    metric: Annotated[str | None, typer.Option(help="Default: the objective, or the first.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The number of items to show with their replies.")] = 10,
) -> None:
    """Show what a candidate fixed or broke, reply by reply."""
    with output.messages():
        from sweeps.cli.console import show
        from sweeps.report.views.differences import differences
        from sweeps.results import Results

        changes = differences(Results.open(directory), candidate, against, metric, limit)
    if form == "json":
        print(json.dumps(changes.to_dict(), indent=2))
    else:
        show(changes.to_terminal())
