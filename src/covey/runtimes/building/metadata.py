"""A build's OCI labels and its bill of materials."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import covey
from covey.runtimes.catalogue import Recipe

OCI = "org.opencontainers.image."
BILL = "sbom.cdx.json"


def labels_of(recipe: Recipe, fingerprint: str, base: str | None) -> dict[str, str]:
    """A build's labels. No time of day is among them: an image has its own."""
    about = f"{recipe.framework} {recipe.version} on Python {recipe.python}, for {recipe.device}"
    standard = {"title": recipe.name, "version": recipe.version, "description": about, "base.name": base}
    ours = {"framework": recipe.framework, "python": recipe.python, "device": recipe.device}
    ours |= {"fingerprint": fingerprint, "covey": covey.__version__}
    labels = {OCI + name: value for name, value in standard.items() if value}
    return labels | {f"covey.runtime.{name}": value for name, value in ours.items()}


def bill_of_materials(labels: Mapping[str, str], lock: Sequence[str]) -> dict[str, Any]:
    """A build's bill of materials, in CycloneDX 1.5.

    The base image is one component: what is inside it is for its maker's bill.
    """
    components: list[dict[str, Any]] = [{"type": "library", "name": "covey", "version": labels["covey.runtime.covey"]}]
    for line in lock:
        pin, *hashes = line.split(" --hash=sha256:")
        name, _, version = pin.partition("==")
        purl, digests = f"pkg:pypi/{name}@{quote(version)}", [{"alg": "SHA-256", "content": one} for one in hashes]
        components.append({"type": "library", "name": name, "version": version, "purl": purl, "hashes": digests})
    base = labels.get(f"{OCI}base.name")
    if base:
        components.append({"type": "container", "name": base})
    subject = {"name": labels[f"{OCI}title"], "version": labels[f"{OCI}version"]}
    metadata = {"component": {"type": "container" if base else "application", **subject}}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": metadata,
        "components": components,
    }
