"""The workload of secure aggregation on Covey."""

from benchmarks.contenders import masked, noop
from covey.federated import App, Arrays, Client, Result, Run

app = App()


@app.task
def train(client: Client, model: Arrays) -> Result:
    model["w"] += masked.shift(client.index)
    return Result(model, weight=noop.examples(client.index))


@app.server
def main(run: Run, folder: str = ".", rounds: int = 10) -> Arrays:
    state = run.state(model=masked.initial_model())
    recorder = noop.Recorder(state.model)
    accepted = 0
    for number in run.rounds(rounds):
        # A round counts once it is committed, which happens between one pass of this loop and the next.
        if number > 1:
            recorder.round_done(accepted)
        mean = run.gather(train.bind(state.model), like=state.model, secure=True)
        state.model = mean.value
        accepted = len(mean.clients)
    recorder.round_done(accepted)
    masked.save(folder, recorder, state.model)
    return state.model
