"""`sweeps export`: a checkpoint with all that it takes to use it. This loads neither torch nor Ray."""

from sweeps.exporting.export import export

__all__ = ["export"]
