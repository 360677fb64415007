from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from covey.core.storage import files
from covey.node.storage import NodeJobFolder, add_checksums


@given(st.lists(st.sampled_from(["accepted", "refused", "commit", "crash"]), max_size=30))
def test_no_state_that_a_call_can_name_is_pruned_and_the_rest_is(tmp_path_factory, history):
    folder = NodeJobFolder(tmp_path_factory.mktemp("job"))
    folder.create()
    commits, committed, pending = 0, None, None
    for step in history:
        if step == "commit":
            commits, committed = commits + 1, pending
        elif step == "crash":
            pending = committed
        else:
            epoch = f"1-{commits}"
            folder.prune(
                SimpleNamespace(
                    state=pending, call=SimpleNamespace(epoch=epoch, keeps=[], moment=(0, 1, commits + 1, 0))
                )
            )
            earlier = {path.name for path in folder.state("").iterdir() if not path.name.startswith(f"{epoch}-")}
            assert earlier == {committed} - {None}
            assert pending is None or folder.state(pending).exists()
            version = folder.new_version(epoch, b"secret", "digest")
            folder.state(version).touch()
            pending = version if step == "accepted" else pending


def test_states_and_vaults_of_format_1_get_one_checksum_however_often_that_is_tried(tmp_path):
    folder = NodeJobFolder(tmp_path / "job")
    folder.create()
    paths = (folder.state("1-1-a"), folder.vault("secret"))
    for path in paths:
        path.write_bytes(b"kept")
    for _ in range(2):
        add_checksums(tmp_path)
        assert [files.verified(path.read_bytes(), path) for path in paths] == [b"kept"] * 2


def test_states_that_a_streams_tasks_may_yet_bring_are_kept(tmp_path):
    folder = NodeJobFolder(tmp_path)
    folder.create()
    for version in ("1-1-a", "1-2-b", "1-3-c", "1-10-d"):
        folder.state(version).touch()
    folder.prune(SimpleNamespace(state="1-1-a", call=SimpleNamespace(epoch="1-9", keeps=["1-3"], moment=(0, 1, 10, 0))))
    assert {path.name for path in folder.state("").iterdir()} == {"1-1-a", "1-3-c", "1-10-d"}


def test_states_that_a_resumed_run_may_start_from_are_kept(tmp_path):
    folder = NodeJobFolder(tmp_path)
    folder.create()

    def perform(state, epoch, loop, round, keeps=()):
        call = SimpleNamespace(epoch=epoch, keeps=keeps, moment=(0, loop, round, 0))
        folder.prune(SimpleNamespace(state=state, call=call))
        folder.state(f"{epoch}-a").touch()
        return {path.name for path in folder.state("").iterdir()}

    perform(None, "0-0", 1, 1)
    perform("0-0-a", "1-1", 1, 2)
    # A stream's result of round 2 is not committed in round 4, so that task may be done again.
    assert "0-0-a" in perform("1-1-a", "1-3", 1, 4, keeps=["1-1"])
    assert perform("1-3-a", "1-4", 2, 1) == {"1-3-a", "1-4-a"}
    perform("1-4-a", "2-1", 2, 2)
    # Loop 1 may be given more rounds.
    assert perform("2-1-a", "2-2", 2, 3) == {"1-3-a", "2-1-a", "2-2-a"}
