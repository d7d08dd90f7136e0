"""Judging and checking replies that were made elsewhere, in this process and with no results folder."""

from sweeps.grading.commands import audit_file, grade_file, replay_file

__all__ = ["audit_file", "grade_file", "replay_file"]
