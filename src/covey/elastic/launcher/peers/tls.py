"""TLS between a job's launchers. Each side has to show the job's one certificate, and trusts no other."""

import os
import ssl

from covey.core import linux


def peer_context(pem: str, *, is_server: bool) -> ssl.SSLContext:
    """Make a TLS context from a private key and its certificate. They stay in memory, and never touch a disk."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    with os.fdopen(linux.memory_file("certificate"), "w") as file:
        file.write(pem)
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    return context
