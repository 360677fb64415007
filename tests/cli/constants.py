"""`covey` with other values for some of its constants, so that a test need not wait out a real timeout."""

import importlib
import json
import runpy
import sys


def with_constants(constants):
    """A `prefix` for the command. Each name is a module below `covey`, a dot, and the constant."""
    return (sys.executable, "-P", __file__, json.dumps(constants))


if __name__ == "__main__":
    _, given, *sys.argv = sys.argv
    for path, value in json.loads(given).items():
        module, _, name = f"covey.{path}".rpartition(".")
        constants = vars(importlib.import_module(module))
        assert name in constants, f"there is no {path}"
        constants[name] = value
    runpy.run_path(sys.argv[0], run_name="__main__")
