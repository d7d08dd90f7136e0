"""Calls of `sweeps analyze`."""

import json

from typer.testing import CliRunner

from sweeps.cli.commands import app


def analyze(*arguments):
    return CliRunner().invoke(app, ["analyze", *map(str, arguments), "--format", "json"], catch_exceptions=False)


def report(*arguments):
    result = analyze(*arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    result = analyze(*arguments)
    assert result.exit_code == 2
    return " ".join(result.stderr.split())


def means(analysis):
    return {(estimate["candidate"], estimate["metric"]): estimate["mean"] for estimate in analysis["estimates"]}
