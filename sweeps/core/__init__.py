"""What plug-ins may import. Importing it loads neither torch nor Ray; `sweeps.core.weights` loads torch."""

from sweeps.core.adapters import Adapter
from sweeps.core.chat import ChatFormat
from sweeps.core.contracts import (
    DataSet,
    Engine,
    Judge,
    Measure,
    Probed,
    Recipe,
    RunningEngine,
    Source,
    Suite,
    Trainer,
    TrainingRun,
    Workload,
)
from sweeps.core.errors import EngineLostError, InputError, RunStoppedError, SweepsError, UnitError
from sweeps.core.examples import Example, Examples
from sweeps.core.hashing import derive_seed, digest
from sweeps.core.model import Model
from sweeps.core.records import Decoding, Item, Message, Metric, Reply, Request, Score, Verdict
from sweeps.core.rubrics import Answer, Rubric
from sweeps.core.settings import UNKEYED, Choices, Hardware, Resources, Settings
from sweeps.core.tables import Row, TableFile
from sweeps.core.wrappers import Wrapper

__all__ = [
    "UNKEYED",
    "Adapter",
    "Answer",
    "ChatFormat",
    "Choices",
    "DataSet",
    "Decoding",
    "Engine",
    "EngineLostError",
    "Example",
    "Examples",
    "Hardware",
    "InputError",
    "Item",
    "Judge",
    "Measure",
    "Message",
    "Metric",
    "Model",
    "Probed",
    "Recipe",
    "Reply",
    "Request",
    "Resources",
    "Row",
    "Rubric",
    "RunStoppedError",
    "RunningEngine",
    "Score",
    "Settings",
    "Source",
    "Suite",
    "SweepsError",
    "TableFile",
    "Trainer",
    "TrainingRun",
    "UnitError",
    "Verdict",
    "Workload",
    "Wrapper",
    "derive_seed",
    "digest",
]
