"""One of Flower's robust strategies, on replies that wait in memory as in a run: `flower_robust NAME FOLDER`."""

import sys
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg, MultiKrum
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.contenders import poisoned

STRATEGIES = {
    "Median": FedMedian(),
    "Trimmed mean": FedTrimmedAvg(beta=poisoned.TRIM),
    "Multi-Krum": MultiKrum(
        num_malicious_nodes=poisoned.FAULTY, num_nodes_to_select=poisoned.CLIENTS - poisoned.FAULTY
    ),
}


def replies() -> list[Message]:
    """Made anew for each call, because a strategy empties them."""
    made = []
    for node, update in enumerate(poisoned.updates(), start=2):
        arrays = ArrayRecord({key: Array(array) for key, array in update.items()})
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        made.append(Message(content, reply_to=Message(RecordDict(), node, MessageType.TRAIN)))
    return made


def main(name: str, folder: Path) -> None:
    def aggregate(given: list[Message]) -> dict[str, np.ndarray]:
        arrays, _ = STRATEGIES[name].aggregate_train(1, given)
        return {key: array.numpy() for key, array in arrays.items()}

    # Flower's runtime sets these, and no message can be made without them.
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    poisoned.record(folder, replies, aggregate)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
