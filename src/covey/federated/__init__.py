"""Federated learning: tasks that run on clients, and a server function that gathers their results.

Start with `app.py` and `run.py`, which users touch. `strategies/` has whole training loops, `exchange/` carries out one
gather, and `fleets/` hands its calls to clients, where `tasks/` and `transforms/` run them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from covey.core.values.arrays import Arrays
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.differences import apply_update, get_update
from covey.federated.aggregate.gathered import RoundFailed
from covey.federated.aggregate.sums import Mean, Sum
from covey.federated.app import App
from covey.federated.client import Client, Result
from covey.federated.eligibility import Eligibility
from covey.federated.exchange.privacy_options import CentralDP, LocalDP
from covey.federated.exchange.secure_options import SecureAggregation
from covey.federated.run import Run
from covey.federated.transforms.chain import Transform, TransformContext
from covey.federated.transforms.compression import Compression, Quantize, TopK
from covey.federated.transforms.validation import Refused
from covey.federated.weights import get_weights, set_weights

if TYPE_CHECKING:
    from covey.federated.aggregate.robust.rules import Median, TrimmedMean
    from covey.federated.strategies.drift import FedProx, Scaffold
    from covey.federated.strategies.fairness import QFedAvg
    from covey.federated.strategies.fedavg import FaultTolerantFedAvg, FedAvg
    from covey.federated.strategies.fedbuff import FedBuff
    from covey.federated.strategies.optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
    from covey.federated.strategies.robust import Bulyan, FedMedian, FedTrimmedAvg, Krum, MultiKrum
    from covey.federated.strategies.round import Round
    from covey.federated.strategies.strategy import Strategy
    from covey.federated.studies.analytics.queries import describe, histogram, quantiles
    from covey.federated.studies.tables.files.reading import read_table
    from covey.federated.studies.tables.tables import Tables

__all__ = [
    "App",
    "Arrays",
    "Bulyan",
    "CentralDP",
    "Client",
    "Collect",
    "Compression",
    "Eligibility",
    "FaultTolerantFedAvg",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedMedian",
    "FedProx",
    "FedTrimmedAvg",
    "FedYogi",
    "Krum",
    "LocalDP",
    "Mean",
    "Median",
    "MultiKrum",
    "QFedAvg",
    "Quantize",
    "Refused",
    "Result",
    "Round",
    "RoundFailed",
    "Run",
    "Scaffold",
    "SecureAggregation",
    "Strategy",
    "Sum",
    "Tables",
    "TopK",
    "Transform",
    "TransformContext",
    "TrimmedMean",
    "apply_update",
    "describe",
    "get_update",
    "get_weights",
    "histogram",
    "quantiles",
    "read_table",
    "set_weights",
]

# Imported at first use: an app needs few of them, and every worker would start later for the rest.
_DEFERRED = {
    "aggregate.robust.rules": ["Median", "TrimmedMean"],
    "studies.analytics.queries": ["describe", "histogram", "quantiles"],
    "strategies.drift": ["FedProx", "Scaffold"],
    "strategies.fairness": ["QFedAvg"],
    "strategies.fedavg": ["FaultTolerantFedAvg", "FedAvg"],
    "strategies.fedbuff": ["FedBuff"],
    "strategies.optimizers": ["FedAdagrad", "FedAdam", "FedAvgM", "FedYogi"],
    "strategies.robust": ["Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum"],
    "strategies.round": ["Round"],
    "strategies.strategy": ["Strategy"],
    "studies.tables.files.reading": ["read_table"],
    "studies.tables.tables": ["Tables"],
}


def __getattr__(name: str) -> Any:
    for module, names in _DEFERRED.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
