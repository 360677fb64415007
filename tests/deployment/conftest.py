import pytest

from tests.processes import wait_until


class Gates:
    def __init__(self, folder):
        self.folder = folder
        self.flags = ("--set", f"gates={folder}")
        folder.mkdir()

    def hold(self, round, *clients):
        for client in clients:
            (self.folder / f"hold-{round}-{client}").touch()

    def open(self):
        for path in self.folder.glob("hold-*"):
            path.unlink()

    def tries(self, round, client):
        path = self.folder / f"began-{round}-{client}"
        return path.stat().st_size if path.exists() else 0

    def noises(self):
        """For each call, what each of its tries has drawn from the global generators."""
        return [path.read_text().splitlines() for path in sorted(self.folder.glob("noise-*"))]

    def reached(self, round, client, times=1):
        wait_until(lambda: self.tries(round, client) >= times, 60)


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path / "gates")
