import pytest

from covey.protocol.advice import plateau, suggestions
from covey.protocol.training import Throughput, TrainingRecord


def sizes(rates, seconds=100):
    return [Throughput(workers // 2, workers, rate * seconds, seconds) for workers, rate in rates.items()]


@pytest.mark.parametrize(
    ("rates", "enough"),
    [
        ({2: 100}, None),
        ({2: 100, 4: 190, 8: 300}, None),
        ({2: 100, 4: 190, 6: 195, 8: 150}, 4),
        ({2: 100, 4: 100, 8: 300}, None),
    ],
)
def test_the_plateau_is_where_no_larger_size_has_paid(rates, enough):
    found = plateau(sizes(rates))
    assert (found and found.workers) == enough


def test_a_size_counts_once_its_runs_add_up_to_a_minute():
    run = TrainingRecord(peak_memory=1 << 30, throughput=sizes({2: 100, 4: 101}, seconds=40))
    assert suggestions([run], on_nodes=True) == ["memory has peaked at 1G on a node; ask for --memory 1280M"]
    assert suggestions([run, run], on_nodes=True)[1].endswith("so use --nnodes 1 --nproc-per-node 2")
