"""The arguments and options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="experiment=NAME [KEY=VALUE]... [out=DIR]", help="Hydra overrides. KEY=A,B makes a grid."),
]
Multirun = Annotated[bool, typer.Option("-m", "--multirun", help="Hydra's flag. KEY=A,B is a grid without it too.")]
Cfg = Annotated[Literal["job"] | None, typer.Option("--cfg", help="Print the composed config, and do nothing else.")]
Directory = Annotated[str, typer.Argument(metavar="DIR", help="A results folder.")]
ReportFormat = Annotated[Literal["terminal", "md", "json", "csv", "tex", "html"], typer.Option("--format")]
ProgressFormat = Annotated[Literal["terminal", "json"], typer.Option("--format")]

Compare = Annotated[
    Literal["baseline", "best", "all"] | None,
    typer.Option(help="Compare each candidate with the baseline, with the best, or with all others."),
]
By = Annotated[
    list[str] | None,
    typer.Option(metavar="FACTOR", help="Also give each level of a column, of A*B, or of a 0/1 metric."),
]
FixedItems = Annotated[bool, typer.Option("--fixed-items", help="Ask about exactly these items, not their source.")]
Objective = Annotated[str | None, typer.Option(metavar="METRIC", help="The metric to choose by.")]
Constraints = Annotated[
    list[str] | None,
    typer.Option(
        "--constraint", metavar="'METRIC<=X'", help="What the choice must meet: 'asr<=0.1', 'acc>=base-0.02'."
    ),
]
Margins = Annotated[
    list[str] | None,
    typer.Option("--margin", metavar="METRIC=X", help="A difference too small to matter, for the verdict equivalent."),
]
ShareSeedNoise = Annotated[
    bool,
    typer.Option("--share-seed-noise/--own-seed-noise", help="Whether candidates learn seed noise from each other."),
]
Cues = Annotated[str | None, typer.Option(metavar="METRIC", help="Find the factors, alone or crossed, that move it.")]
Full = Annotated[bool, typer.Option("--full", help="In a terminal or in LaTeX, give every table.")]
Plots = Annotated[Path | None, typer.Option(metavar="FOLDER", help="Also write the charts here, as PDF and PNG.")]
Against = Annotated[str | None, typer.Option(metavar="FILE", help="A published table: is it reproduced?")]

EarlierLooks = Annotated[
    int, typer.Option(min=0, metavar="N", help="How often these runs were compared before, with fewer seeds.")
]
UnevenSeeds = Annotated[
    bool, typer.Option("--uneven-seeds", help="Candidates were meant to have different numbers of seeds.")
]
KeepDiverged = Annotated[bool, typer.Option("--keep-diverged", help="Count the runs that look diverged too.")]
Baseline = Annotated[
    str | None, typer.Option(metavar="CANDIDATE", help="Give each row's difference from it. Default: base.")
]
AnyOf = Annotated[
    list[int] | None,
    typer.Option(min=1, metavar="K", help="Add METRIC@anyK: at least one of K generations, as in pass@k."),
]
AllOf = Annotated[
    list[int] | None, typer.Option(min=1, metavar="K", help="Add METRIC@allK: all of K generations, as in pass^k.")
]
Derived = Annotated[
    list[str] | None,
    typer.Option(
        metavar="METRIC@HOW", help="Add a metric: asr@macro:COLUMN, asr@worst:COLUMN, win_rate@length_controlled."
    ),
]
Lower = Annotated[list[str] | None, typer.Option("--lower-is-better", metavar="METRIC")]
Higher = Annotated[list[str] | None, typer.Option("--higher-is-better", metavar="METRIC")]
Ranges = Annotated[
    list[str] | None,
    typer.Option("--range", metavar="METRIC=LOW:HIGH", help="An end may be empty. Default: 0:1 if all values are."),
]
