"""Kubernetes, through its official client."""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from covey.core.errors import CoveyError, UsageError
from covey.engines.engine import Claim, ClaimStatus, Engine, EngineRefusal
from covey.engines.kubernetes import pods
from covey.protocol.client.link import Unavailable

_SECONDS = (5, 30)  # to connect, and to answer
_OUR_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _OverQuota(Unavailable):
    """A quota has kept something from being made. Unlike after a lost answer, it is certain that nothing was made."""


class KubernetesEngine(Engine):
    """Starts each pilot in a pod of `image`, with the kubeconfig's or the cluster's own credentials."""

    shares_claims = False

    def __init__(self, owner: str, image: str | None, namespace: str | None) -> None:
        super().__init__(owner)
        self._owner, self._image, settings = owner, image, client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(settings)
                own = _OUR_NAMESPACE.read_text().strip()
            else:
                file = os.environ.get("KUBECONFIG")
                config.load_kube_config(file, client_configuration=settings, persist_config=False)
                own = config.list_kube_config_contexts(file)[1]["context"].get("namespace", "default")
        except Exception as error:  # a file that is not a kubeconfig raises whatever its content leads to
            raise UsageError(f"the engine kubernetes needs a kubeconfig, or in-cluster credentials: {error}") from None
        settings.retries = False
        self._api, self._address, self._namespace = (
            client.CoreV1Api(client.ApiClient(settings)),
            settings.host,
            namespace or own,
        )

    def check_ready(self) -> None:
        if not self._image:
            raise UsageError(
                "the engine kubernetes needs Covey's own image, in COVEY_KUBERNETES_IMAGE; see docs/scaling.md"
            )

    def own_host(self) -> str:
        try:
            family, _, _, _, address = socket.getaddrinfo(urlsplit(self._address).hostname, 443)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # which sends nothing
                return str(probe.getsockname()[0])
        except OSError as error:
            raise Unavailable(f"Kubernetes cannot be reached at {self._address}: {error.strerror}") from None

    def start(self, claim: Claim) -> None:
        assert self._image
        labels = {pods.OWNER_LABEL: self._owner, "covey/job": claim.ticket.pledge.job}
        metadata = {"name": self._prefix + claim.name, "labels": {**labels, "app.kubernetes.io/managed-by": "covey"}}
        secret = {"metadata": metadata, "immutable": True, "stringData": {"ticket": claim.ticket.model_dump_json()}}
        self._call(self._api.create_namespaced_secret, body=secret)
        try:
            self._call(self._api.create_namespaced_pod, body=pods.manifest(claim, metadata, self._image))
        except (EngineRefusal, _OverQuota):  # we may not list secrets, so without a pod nothing would lead to this one
            with suppress(CoveyError):
                self._call(self._api.delete_namespaced_secret, name=metadata["name"])
            raise

    def look(self) -> dict[str, ClaimStatus]:
        try:
            found = self._call(self._api.list_namespaced_pod, label_selector=f"{pods.OWNER_LABEL}={self._owner}")
        except EngineRefusal as error:  # credentials can be mended, and the pods go on meanwhile
            raise Unavailable(str(error)) from None
        return {pod["metadata"]["name"].removeprefix(self._prefix): pods.claim_status(pod) for pod in found["items"]}

    def cancel(self, claim: str) -> None:
        for delete in (self._api.delete_namespaced_secret, self._api.delete_namespaced_pod):
            self._call(delete, name=self._prefix + claim)

    def _call(self, method: Callable[..., Any], **arguments: Any) -> Any:
        """Call the API, and return plain JSON: the client's own classes take longer to build than the request does."""
        try:
            answer = method(namespace=self._namespace, _preload_content=False, _request_timeout=_SECONDS, **arguments)
            return json.loads(answer.data)
        except client.ApiException as error:
            if error.status == 404 and "name" in arguments:
                return None
            said = _message(error)
            if "exceeded quota" in said:
                raise _OverQuota(f"Kubernetes says: {said}") from None
            if error.status in (400, 403, 404, 422):
                raise EngineRefusal(f"Kubernetes has refused it: {said}") from None
            raise Unavailable(f"Kubernetes says: {said}") from None
        except (HTTPError, OSError, ValueError) as error:
            cause = str(error).rpartition(": ")[2]
            raise Unavailable(f"Kubernetes cannot be reached at {self._address}: {cause}") from None


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (ValueError, KeyError, TypeError):
        return f"{error.status} {error.reason}"
