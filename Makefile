PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DRY_CUDA := tests/dry_cuda/run $(BIN)/python

.PHONY: bench test test-dry-cuda lint benchmarks host-cost gpu-report soak install-check

bench: $(VENV)/.base
	$(BIN)/prefetch bench

# The simulated device changes torch for the whole process, so its tests run apart.
test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile
	$(BIN)/pytest --simulated

# Status 77: dry CUDA cannot be built here, and has said why. CI may not skip it.
test-dry-cuda: $(VENV)/.dev
	$(DRY_CUDA) -m pytest -m gpu -n 2 --dist loadfile || { [ $$? = 77 ] && [ -z "$$CI" ]; }

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.dev
	$(BIN)/pytest benchmarks $(ARGS)

# With no copies or kernels, what remains is the host's time.
host-cost: $(VENV)/.dev
	DRY_CUDA_VALUES=0 $(DRY_CUDA) -m pytest benchmarks/test_host_cost.py $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak

install-check:
	PYTHON=$(PYTHON) tests/installation.sh

# For a borrowed machine: uses the Python that is there, and installs nothing.
REPORT ?= gpu-report
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report --out $(REPORT) $(if $(PART),--part $(PART))

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
