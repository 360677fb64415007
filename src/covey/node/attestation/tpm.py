"""A device's TPM 2.0, through tpm2-tools. TPM2TOOLS_TCTI chooses it, as for those tools."""

import base64
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from covey.core.errors import CoveyError
from covey.runtimes.execution import tools

_CERTIFICATE = "0x1c00002"  # where makers leave that of the RSA endorsement key
_LONGEST_SECONDS = 240
# With no resource manager, each tool leaves its keys loaded, and a TPM has room for three.
_PRELUDE = "set -e; tpm() { tpm2_flushcontext -t; \"$@\"; }; trap 'tpm2_flushcontext -t' EXIT"


class TpmError(CoveyError):
    """The TPM has failed, or its tools are missing."""


class Tpm:
    """A session with the TPM, for one attestation. Its keys are in a temporary folder, and none is left in the TPM."""

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="covey-tpm-"))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def evidence(self, binding: bytes, pcrs: Sequence[int]) -> dict[str, Any]:
        """The TPM's certificate, a new attestation key, and that key's quote of `binding` and these PCRs."""
        selection = f"sha256:{','.join(map(str, sorted(pcrs)))}"
        self._run(
            f"tpm2_nvread {_CERTIFICATE} -o certificate",
            "tpm2_createek -G rsa -c ek.ctx",
            "tpm2_createak -C ek.ctx -G ecc -g sha256 -s ecdsa -c ak.ctx -u key",
            f"tpm2_quote -c ak.ctx -l {selection} -q {binding.hex()} -g sha256 -m quote -s signature -f plain",
            f"tpm2_pcrread {selection} -o pcrs",
        )
        parts = {name: (self._folder / name).read_bytes() for name in ("certificate", "key", "quote", "signature")}
        # Its place in the TPM may be longer than it is, and padded.
        parts["certificate"] = parts["certificate"][: 4 + int.from_bytes(parts["certificate"][2:4])]
        values = (self._folder / "pcrs").read_bytes().hex(" ", 32).split()
        evidence: dict[str, Any] = {name: base64.b64encode(data).decode() for name, data in parts.items()}
        return evidence | {"pcrs": dict(zip(sorted(pcrs), values, strict=False))}

    def activate(self, credential: bytes) -> bytes:
        """Decrypt the coordinator's credential, which only the TPM that gave the `evidence` can do."""
        (self._folder / "credential").write_bytes(credential)
        self._run(
            "tpm2_startauthsession --policy-session -S session",
            "tpm2_policysecret -S session -c e",
            "tpm2_activatecredential -c ak.ctx -C ek.ctx -i credential -o secret -P session:session "
            "|| { tpm2_flushcontext session; false; }",
            "tpm2_flushcontext session",
        )
        return (self._folder / "secret").read_bytes()

    def _run(self, *commands: str) -> None:
        if not shutil.which("tpm2_quote"):
            raise TpmError("the coordinator asks for a TPM, and tpm2-tools are not installed")
        script = "\n".join([_PRELUDE, *(f"tpm {command}" for command in commands)])
        errors = []
        with suppress(CoveyError):  # it has taken too long
            answer = tools.call(["/bin/sh", "-c", script], timeout=_LONGEST_SECONDS, cwd=self._folder)
            if not answer.status:
                return
            errors = [line.strip() for line in answer.text.splitlines() if line.startswith("ERROR")]
        raise TpmError(f"the TPM has failed: {errors[0] if errors else 'it does not answer'}")
