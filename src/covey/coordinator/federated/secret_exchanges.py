"""Exchanges under central privacy: no viewer hears who is in them, and their updates do not outlast them.

An update is never put in the database, whose log and free pages would keep it. It waits in a file, which the job's
server process has erased as soon as the noisy sum is on disk.
"""

import asyncio
import base64
from contextlib import suppress

from covey.coordinator.federated.open_exchanges import OpenExchanges
from covey.coordinator.home import CoordinatorJobFolder
from covey.core.storage import files
from covey.protocol.messages import Payload, TaskReport

_MARK = ".secret-cohorts"  # an empty file in the folder of a job that has had such an exchange with devices


def mark_job(folder: CoordinatorJobFolder) -> None:
    """Record that what devices have done in this job is not for viewers."""
    if not has_secret_cohorts(folder):
        (folder.path / _MARK).touch()
        files.sync(folder.path)


def has_secret_cohorts(folder: CoordinatorJobFolder) -> bool:
    """Whether `mark_job` has been called for this job."""
    return (folder.path / _MARK).exists()


async def move_to_file(report: TaskReport, folder: CoordinatorJobFolder, open_exchanges: OpenExchanges) -> None:
    """Make a blob of a value that has come inside its report, and have the report name that instead."""
    if not (report.value and report.value.inline):
        return
    inline, report.value = report.value.inline, None
    with suppress(ValueError):  # the server process refuses a report without a value
        data = base64.b64decode(inline, validate=True)
        if data:
            digest = folder.blobs.put([data])
            report.value = Payload(blob=digest)
            with open_exchanges.arriving(digest):
                await asyncio.to_thread(files.sync, folder.blobs.path(digest), folder.blobs.folder)
