"""What an operator does about a coordinator or a node that has ended by itself, and whether it had a right to."""

from tests.chaos.damage import says_full


class Repairs:
    """A host may end only by naming damage to its own files, or refuse to start by naming its full disk.

    Damage to one job's files is no reason, since the other jobs must go on.
    """

    def __init__(self, testbed, findings):
        self._testbed, self._findings = testbed, findings

    def attend(self, name):
        testbed, findings = self._testbed, self._findings
        flips = [flip for flip in testbed.flips if flip.file.host == name and not flip.file.job]
        status, said = testbed.hosts[name].returncode, "".join(testbed.log_of_last_start(name).splitlines()[-1:])
        if status > 0 and (named := [flip for flip in flips if flip.is_named_in(said)]):
            findings.checked(6, "hosts that stopped, and named the damage")
            self._restore(name, named)
        elif status > 0 and says_full(said) and name in testbed.filled_while_starting:
            if not testbed.is_full(name):  # or else it is started when there is room
                findings.checked(6, "hosts that could not start, and named the full disk")
                testbed.start_host(name)
        else:
            findings.violate(1, f"{name} has ended by itself, with status {status}: {said}")
            for flip in flips:  # so that the run can go on
                flip.undo()
            testbed.start_host(name)

    def _restore(self, name, flips):
        if undone := [flip for flip in flips if flip.undo()]:
            self._findings.note(f"restored {', '.join(str(flip.file) for flip in undone)}")
            self._testbed.start_host(name)
        else:  # the damage has been copied to where we cannot find it, so there is no good copy
            self._findings.note(f"{name} cannot be restored, so the cluster is set up anew", aloud=True)
            self._findings.checked(6, "of those, beyond repair: the cluster was set up anew")
            self._testbed.start_anew()
