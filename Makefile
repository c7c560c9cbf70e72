PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench test lint benchmarks gpu-report soak install-check

bench: $(VENV)/.base
	$(BIN)/prefetch bench

# The simulated device changes torch for the whole process, so its tests run apart.
test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile
	$(BIN)/pytest --simulated

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.dev
	$(BIN)/pytest benchmarks $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak

install-check:
	PYTHON=$(PYTHON) tests/installation.sh

# For a borrowed machine: uses the Python that is there, and installs nothing.
REPORT ?= gpu-report
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report --out $(REPORT)

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
