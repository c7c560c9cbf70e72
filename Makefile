PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
BIN := $(VENV)/bin
OLDEST_BIN := $(OLDEST_VENV)/bin
DRY_CUDA := tests/dry_cuda/run $(BIN)/python

.PHONY: bench test test-dry-cuda test-oldest lint headline benchmarks host-cost gpu-report soak fuzz install-check

bench: $(VENV)/.base
	$(BIN)/prefetch bench

# The simulated device changes torch for the whole process, so its tests run apart.
test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile
	$(BIN)/pytest --simulated

# Status 77: dry CUDA cannot be built here, and has said why. CI may not skip it.
test-dry-cuda: $(VENV)/.dev
	$(DRY_CUDA) -m pytest -m gpu -n 2 --dist loadfile || { [ $$? = 77 ] && [ -z "$$CI" ]; }

# The tests with every floor of pyproject.toml. Outside CI, as it installs a second torch.
# The simulated device and dry CUDA need a newer one.
test-oldest:
	test -x $(OLDEST_BIN)/pip || $(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_BIN)/python tests/oldest.py > $(OLDEST_VENV)/floors.txt
	$(OLDEST_BIN)/pip install --quiet --constraint $(OLDEST_VENV)/floors.txt --editable ".[dev]"
	$(OLDEST_BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

headline: $(VENV)/.dev
	$(BIN)/pytest benchmarks/test_headline.py --benchmark-quiet $(ARGS)

benchmarks: $(VENV)/.dev
	$(BIN)/pytest benchmarks $(ARGS)

# With no copies or kernels, what remains is the host's time.
host-cost: $(VENV)/.dev
	DRY_CUDA_VALUES=0 $(DRY_CUDA) -m pytest benchmarks/test_host_cost.py $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak

# The second run checks each index too, as guard pages see only the ends of whole buffers.
fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.vision.formats.fuzz $(ARGS)
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m tests.vision.formats.fuzz --count 100000 $(ARGS)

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
