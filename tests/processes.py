"""Processes that try to outlive their parents, and ways to see whether they have."""

import time
from contextlib import suppress

import psutil

KINDS = ("plain", "setsid", "double-fork", "empty-environment", "deaf", "frozen")

_SCRIPT = """
stay() { echo "$1 'echo \\$\\$ > $2.tmp; mv $2.tmp $2.pid; $3 exec sleep 600'"; }
cd "$(dirname "$0")"
exec >/dev/null 2>&1 </dev/null
eval "$(stay 'sh -c' plain-$$)" &
eval "$(stay 'setsid sh -c' setsid-$$)" &
(eval "$(stay 'setsid sh -c' double-fork-$$)" &)
eval "$(stay 'env -i /usr/bin/setsid /bin/sh -c' empty-environment-$$)" &
eval "$(stay 'setsid sh -c' deaf-$$ 'trap "" TERM;')" &
eval "$(stay 'setsid sh -c' frozen-$$ 'kill -STOP $$;')" &
until [ "$(ls *-$$.pid | wc -l)" = 6 ]; do sleep 0.01; done
"""


def wait_until(condition, seconds=30):
    """A condition that is dear to check is checked less often, to leave the cores to what is waited for."""
    give_up = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < give_up, "waited in vain"
        cost = time.thread_time() - began
        time.sleep(min(0.01 + 30 * cost, 0.1))


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def with_words(words, processes):
    """Those whose command line has them. Any may end meanwhile."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] * (words in " ".join(process.cmdline()))
    return found


class Strays:
    """`script` starts one process of each kind, and exits when they are all running."""

    def __init__(self, folder):
        folder.mkdir()
        folder.chmod(0o777)
        self.script = folder / "start.sh"
        self.script.write_text(_SCRIPT)

    def started(self):
        return len(list(self.script.parent.glob("*.pid")))

    def wait(self, times=1):
        wait_until(lambda: self.started() >= times * len(KINDS))

    def alive(self):
        processes = []
        for path in self.script.parent.glob("*.pid"):
            with suppress(psutil.Error):
                process = psutil.Process(int(path.read_text()))
                if process.cwd() == str(path.parent):  # and so no stranger with a reused pid
                    processes.append(process)
        return living(processes)

    def kill(self):
        for process in self.alive():
            process.kill()
