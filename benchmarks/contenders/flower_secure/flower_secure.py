"""The workload of secure aggregation on Flower: SecAgg+ with every client a neighbour of every other."""

from typing import Any

from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from benchmarks.contenders import masked, noop


class ShiftingClient(NumPyClient):
    def __init__(self, index: int) -> None:
        self._index = index

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, dict[str, Any]]:
        parameters[0] += masked.shift(self._index)
        return parameters, noop.examples(self._index), {}


def make_client(context: Context) -> Client:
    return ShiftingClient(int(context.node_config["partition-id"])).to_client()


client = ClientApp(client_fn=make_client, mods=[secaggplus_mod])
server = ServerApp()


class RecordedFedAvg(FedAvg):
    def __init__(self, recorder: noop.Recorder, model: NDArrays) -> None:
        self.latest = model
        super().__init__(
            fraction_evaluate=0.0,
            min_fit_clients=masked.CLIENTS,
            min_available_clients=masked.CLIENTS,
            initial_parameters=ndarrays_to_parameters(model),
        )
        self._recorder = recorder

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> tuple[Any, dict[str, Any]]:
        mean, metrics = super().aggregate_fit(server_round, results, failures)
        # SecAgg+ gives float64, which would double what Flower sends out in later rounds.
        self.latest = [array.astype("float32") for array in parameters_to_ndarrays(mean)]
        self._recorder.round_done(len(results))
        return ndarrays_to_parameters(self.latest), metrics


@server.main()
def main(grid: Grid, context: Context) -> None:
    model = masked.initial_model()
    recorder = noop.Recorder(model)
    strategy = RecordedFedAvg(recorder, [model["w"]])
    secure = SecAggPlusWorkflow(
        num_shares=masked.CLIENTS,
        reconstruction_threshold=masked.CLIENTS // 2 + 1,
        max_weight=max(map(noop.examples, range(masked.CLIENTS))),
    )
    config = ServerConfig(num_rounds=context.run_config["rounds"])
    DefaultWorkflow(fit_workflow=secure)(grid, LegacyContext(context, config, strategy))
    masked.save(context.run_config["folder"], recorder, {"w": strategy.latest[0]})
