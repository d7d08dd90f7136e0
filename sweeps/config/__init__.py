"""From a command line to validated candidates. No raw config leaves this package."""

from sweeps.config.candidates import load_sweep
from sweeps.config.schema import Candidate, Setup, Sweep
from sweeps.config.user_files import find_own_modules
