"""Judging and checking replies that were made elsewhere, in this process and with no results folder."""

from sweeps.grading.grade import grade_file
from sweeps.grading.judge_audit import audit_file
from sweeps.grading.replay import replay_file

__all__ = ["audit_file", "grade_file", "replay_file"]
