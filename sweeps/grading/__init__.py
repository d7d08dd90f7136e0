"""Judging replies that were made elsewhere, in this process and with no results folder."""

from sweeps.grading.audit import audit_judge
from sweeps.grading.grade import grade_replies

__all__ = ["audit_judge", "grade_replies"]
