"""Federated learning: tasks that run on clients, and a server function that gathers their results."""

import importlib
from typing import TYPE_CHECKING, Any

from covey.core.arrays import Arrays
from covey.federated.aggregate.collect import Collect
from covey.federated.aggregate.sums import Mean, Sum
from covey.federated.app import App
from covey.federated.client import Client, Result
from covey.federated.compression import Quantize, TopK
from covey.federated.eligibility import Eligibility
from covey.federated.privacy.options import CentralDP, LocalDP
from covey.federated.run import Run
from covey.federated.secure.options import SecureAggregation
from covey.federated.tally import RoundFailed
from covey.federated.weights import get_weights, set_weights

if TYPE_CHECKING:
    from covey.federated.aggregate.robust import Median, TrimmedMean
    from covey.federated.analytics.queries import describe, histogram, quantiles
    from covey.federated.strategies.drift import FedProx, Scaffold
    from covey.federated.strategies.fairness import QFedAvg
    from covey.federated.strategies.fedavg import FaultTolerantFedAvg, FedAvg
    from covey.federated.strategies.fedbuff import FedBuff
    from covey.federated.strategies.optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi
    from covey.federated.strategies.robust import Bulyan, FedMedian, FedTrimmedAvg, Krum, MultiKrum
    from covey.federated.strategies.strategy import Strategy
    from covey.federated.tables.reading import read_table
    from covey.federated.tables.tables import Tables

__all__ = [
    "App",
    "Arrays",
    "Bulyan",
    "CentralDP",
    "Client",
    "Collect",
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
    "Result",
    "RoundFailed",
    "Run",
    "Scaffold",
    "SecureAggregation",
    "Strategy",
    "Sum",
    "Tables",
    "TopK",
    "TrimmedMean",
    "describe",
    "get_weights",
    "histogram",
    "quantiles",
    "read_table",
    "set_weights",
]

# Imported at first use: an app needs few of them, and every worker would start later for the rest.
_DEFERRED = {
    "aggregate.robust": ["Median", "TrimmedMean"],
    "analytics.queries": ["describe", "histogram", "quantiles"],
    "strategies.drift": ["FedProx", "Scaffold"],
    "strategies.fairness": ["QFedAvg"],
    "strategies.fedavg": ["FaultTolerantFedAvg", "FedAvg"],
    "strategies.fedbuff": ["FedBuff"],
    "strategies.optimizers": ["FedAdagrad", "FedAdam", "FedAvgM", "FedYogi"],
    "strategies.robust": ["Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum"],
    "strategies.strategy": ["Strategy"],
    "tables.reading": ["read_table"],
    "tables.tables": ["Tables"],
}


def __getattr__(name: str) -> Any:
    for module, names in _DEFERRED.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
