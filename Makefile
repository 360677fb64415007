PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint docs bench chaos setup

demo: $(READY)  ## Train a federated model on handwritten digits
	@rm -rf build/digits && $(BIN)/covey new build/digits >/dev/null
	$(BIN)/covey run build/digits --clients 10

test: $(READY)  ## The tests that need nothing but Python
	$(BIN)/pytest -q -n auto -m "not services"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  ## Build the manual and the API reference as a site, in build/site
	$(BIN)/mkdocs build --strict

bench: $(READY)  ## Covey beside its peers; ONLY=NAME picks one benchmark
	$(BIN)/python -m benchmarks $(ONLY)

chaos: $(READY)  ## Break a cluster at random, and check Covey's promises; SEED=N and FAULTS=N change the run
	@$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/python -m pip install --quiet --editable '.[torch]'
	$(BIN)/python -m tests.chaos $(SEED:%=--seed=%) $(FAULTS:%=--faults=%)

setup: $(READY)

# The first two lines check the Python and the operating system.
$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Covey needs Python 3.11 or newer; name one with: make PYTHON=...")'
	@$(PYTHON) src/covey/__init__.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@
