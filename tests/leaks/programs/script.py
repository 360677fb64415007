"""A custom or elastic job that logs its arguments and its environment, and fails."""

import os
import sys

from careless import log, long_error, note

notes, job, *words = sys.argv[1:]
note(notes, job, words)
del os.environ["STUDY"]  # it is no secret by its name, so it would rightly stay in the log
log(words)
error = long_error(*(os.environ[name] for name in ("GIVEN", "WANDB_API_KEY", "PASSED_TOKEN", "https_proxy")))
raise RuntimeError(f"{error}: AWS_SECRET_ACCESS_KEY is not set")
