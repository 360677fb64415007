import os
import stat

import numpy as np
import pytest

from covey.federated import App, FedAvg, Result

app = App()


@app.task
def train(client, model):
    (client.out / "personal.txt").write_text("weights")
    return Result({"w": model["w"] + 1})


@app.server
def main(run):
    return FedAvg().fit(run, train, {"w": np.zeros(2)}, rounds=1)


@pytest.fixture(params=[0o022, 0o002, 0o077], ids=oct)
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


def test_outputs_follow_the_umask_and_the_rest_is_private_in_an_old_folder_too(tmp_path, umask):
    out, private = tmp_path / "out", ("journal", "clients")
    for resume in (False, True):
        app.run(clients=2, workers=0, out=out, resume=resume)
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())}
        assert [modes[name] for name in ("model.safetensors", "metrics.jsonl", "report.html")] == [0o666 & ~umask] * 3
        assert [modes[name] for name in ("out", *private)] == [0o777 & ~umask, 0o700, 0o700]
        for name in private:
            (out / name).chmod(0o755)


def test_a_folder_of_the_users_that_is_called_clients_keeps_its_mode(tmp_path):
    (own := tmp_path / "clients").mkdir()
    (own / "__init__.py").touch()
    own.chmod(0o755)
    for resume in (False, True):
        app.run(clients=1, workers=0, out=tmp_path, resume=resume)
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir() if path.is_dir()} == {0o700}
    assert stat.S_IMODE(own.stat().st_mode) == 0o755
