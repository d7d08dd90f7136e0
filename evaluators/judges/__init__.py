"""Judges: what turns replies into verdicts."""
