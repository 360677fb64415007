"""Joining the Ray cluster that RAY_ADDRESS names, or starting one here that calls nobody."""

import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import covey
from covey.core.errors import UsageError
from covey.core.process.supervisor import removal_after_us

_OUR_OWN = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on loopback, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",  # workers that start before our code has arrived are of no use
    "RAY_prestart_worker_first_driver": "0",
}
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


def check_installed() -> None:
    """Raise `UsageError` if Ray is not installed."""
    if not find_spec("ray"):
        raise UsageError("the engine ray needs pip install '.[ray]' in Covey's folder")


@contextmanager
def joined() -> Iterator[Any]:
    """Connect to the cluster, and yield the `ray` module.

    Ray reads its variables as it is imported, so this is where that happens.
    """
    address, home = os.environ.get("RAY_ADDRESS", "").strip() or "local", os.environ.get("HOME", "")
    variables = {"PYTHONUNBUFFERED": "1"}
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # or it warns that this will be the default
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if address == "local":
            folder = tempfile.mkdtemp(prefix="covey-")
            stack.enter_context(removal_after_us(Path(folder)))
            # Unless its home has this file, Ray asks cloud metadata services where it is, with its statistics off too.
            Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
            os.environ.update(_OUR_OWN, HOME=folder, RAY_AUTH_TOKEN=secrets.token_hex(32))
            options, variables["HOME"] = {"include_dashboard": False, "_temp_dir": folder}, home
        elif address != "auto":
            _check_reachable(address)
        import ray

        code = {"py_modules": [str(Path(covey.__file__).parent)], "excludes": ["__pycache__"], "env_vars": variables}
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, runtime_env=code, logging_level=logging.ERROR, **options)
        except (OSError, RuntimeError, ValueError) as error:
            raise UsageError(f"cannot use Ray at {address}: {error}") from None
        finally:
            os.environ["HOME"] = home
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's prints a stack, and raises what an app could catch
        stack.callback(ray.shutdown)
        yield ray


def _check_reachable(address: str) -> None:
    """Refuse an address at which no Ray head answers. Ray itself would try for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme.startswith("http") or not parts.port:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), timeout=10) as head:
            if not parts.scheme and os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                head.sendall(_HTTP2_PREFACE)
                if head.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:  # it is not gRPC: the dashboard, say
                    raise ValueError
    except ValueError:
        raise UsageError(f"RAY_ADDRESS is {address!r}; give the head's HOST:PORT, usually with 6379, or auto") from None
    except OSError as error:
        raise UsageError(f"cannot reach Ray at {address}: {error.strerror or error}") from None
