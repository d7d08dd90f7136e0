"""A results folder, read: its scores, replies and costs. Searches and reports both start from here."""

from sweeps.results.costs import busy_seconds, elapsed_seconds, measured_costs
from sweeps.results.panels import goal_of, levels_of, limits_of, objective_of, panel_of
from sweeps.results.reading import Results
