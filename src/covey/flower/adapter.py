"""A Flower app as a Covey app: its ClientApp runs as a task, and its ServerApp beside the server function."""

import atexit
import gc
import pkgutil
import random
import sys
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from flwr.app import Context, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import ServerApp
from flwr.supercore.logger import update_console_handler

from covey.core.errors import UsageError
from covey.core.sources import files_of
from covey.core.values import codec
from covey.core.values.nested import Value
from covey.federated.app import App
from covey.federated.client import Client, Result
from covey.federated.lifecycle.identity import file_digests
from covey.federated.lifecycle.source import loading
from covey.federated.run import Run
from covey.federated.tasks import seeding
from covey.federated.transforms.called_client import CalledClient
from covey.federated.transforms.validation import Refused
from covey.flower.grid import SERVER, become, node_id
from covey.flower.messages import arrays as quick_arrays
from covey.flower.messages import records
from covey.flower.messages.screening import screen, screen_before_mods
from covey.flower.project import FlowerProject


def app_for(project: FlowerProject) -> App:
    """The Covey app that runs this Flower app."""
    update_console_handler(colored=sys.stderr.isatty())
    quick_arrays.install()
    screen_before_mods()
    app = App()
    # Each side imports only its own half, which may need what the other side lacks.
    client_app = cache(lambda: _component(project.client, ClientApp))

    @app.task
    def flower(client: Client, arrays: list[bytes], run_id: int, config: dict[str, Any], factors: list[str]) -> Result:
        assert isinstance(client, CalledClient)
        try:
            return _answer(client_app(), client, arrays, run_id, config, factors)
        except Refused as refusal:
            return Result({"refused": str(refusal)})

    @app.task
    def flower_start(client: Client) -> Result:
        return Result(None)

    flower._is_seeded = flower_start._is_seeded = False
    app._warm_up = client_app
    app._origin = lambda settings: {"settings": project.config | (settings["overrides"] or {}), "code": _code(project)}

    @app.server
    def main(run: Run, overrides: dict[str, Any] | None = None) -> None:
        from covey.flower.serving import ServerAppRunner  # and so Flower's strategies, which no worker needs

        server_app = _component(project.server, ServerApp)
        # Flower's strategies draw their cohorts from Python's generator, and its privacy draws noise from NumPy's.
        # So outside a simulation that one is left alone: the seed is no secret.
        seed = int(run.rng.integers(2**32))
        if run._fleet.is_remote:
            random.seed(seed)
        else:
            client_app()  # what it lacks is better heard of once, and now
            seeding.seed_globals(seed)
        ServerAppRunner(run, project, overrides or {}).serve(server_app)

    return app


def _code(project: FlowerProject) -> dict[str, str]:
    modules = [reference.partition(":")[0] for reference in (project.server, project.client)]
    return file_digests([path for module in modules for path in files_of(module, project.folder)], project.folder)


def _answer(
    client_app: ClientApp,
    client: CalledClient,
    arrays: list[bytes],
    run_id: int,
    run_config: Mapping[str, Any],
    factors: list[str],
) -> Result:
    envelope, node = codec.decode(client.member.parcel or b""), node_id(client.index)
    if envelope["type"] == "evaluate" and _lacks_evaluation(client_app):
        error = ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "No evaluate function registered with name 'default'"
        return Result({"error": error, "optional": True})
    # Made now, by this machine's clock, which is the one that the reply's time to live is measured on.
    metadata = Metadata(
        run_id, envelope["id"], SERVER, node, "", envelope["group"], time.time(), envelope["ttl"], envelope["type"]
    )
    sent = [arrays[at] for at in envelope["arrays"]]
    message = records.message(metadata, records.unpack(envelope["outline"], sent))
    state = records.unpack(*client.state["records"]) if "records" in client.state else RecordDict()
    node_config = {"partition-id": client.index, "num-partitions": client.count, **client.config}
    context = Context(run_id, node, node_config, state, dict(run_config))

    if not client.is_noise_secret:
        seeding.seed_globals(envelope["seed"])
    become(run_id, node)
    try:
        reply = client_app(message, context)
    finally:
        become(run_id, SERVER)  # which, with no workers, shares this process
    if not isinstance(reply, Message):
        raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
    if reply.has_content():
        screen(reply.content, envelope["type"], sent, factors)
    if context.state or "records" in client.state:
        client.state["records"] = tuple(records.pack(context.state))
    value: Value = (
        {"error": (reply.error.code, reply.error.reason)}
        if reply.has_error()
        else records.pack(reply.content)._asdict()
    )
    return Result(value)


def _lacks_evaluation(client_app: ClientApp) -> bool:
    """An app need not evaluate, though Flower's strategies ask it to by default."""
    return client_app._call is None and "evaluate.default" not in client_app._registered_funcs


def _component(reference: str, kind: type) -> Any:
    with loading(reference):
        found = pkgutil.resolve_name(reference)
    if not isinstance(found, kind):
        raise UsageError(f"{reference} is a {type(found).__name__}, not a {kind.__name__}")
    gc.freeze()  # or every full collection walks all that Flower and the framework have imported
    atexit.register(gc.unfreeze)  # or a file that the app keeps open would never be flushed
    return found
