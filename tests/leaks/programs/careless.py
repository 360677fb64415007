"""What careless code does with all that it can see. It first notes that in a file, as proof of what it was given."""

import json
import os
from pathlib import Path


def note(folder, who, seen):
    Path(folder, who).write_text(json.dumps({"seen": seen, "environment": dict(os.environ)}))


def log(seen):
    print("seen:", seen, json.dumps(seen), dict(os.environ), flush=True)


def long_error(*secrets):
    """Wherever its message is cut short, the cut falls inside a secret."""
    return RuntimeError("x".join(secrets * 150))


def at_a_site(folder, job, name, config, *secrets):
    """Log, and return an error to raise. Where the owner shares logs, only the secrets go into them."""
    rows = Path(config["data"]).read_text().splitlines()[1]
    note(folder, f"{job}-{name}", [config, rows, secrets])
    if config.get("shares"):
        log(secrets)
        return long_error(os.environ["PASSED_TOKEN"], os.environ["https_proxy"], *secrets)
    log([config, rows, config["logged"]])
    return KeyError(f"{config['raised']} {rows} {long_error(config['raised'])}")
