PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
OLDEST := torch==2.6.0 lightning==2.4.0 pytorch-lightning==2.4.0 torchmetrics==1.4.0 fsspec==2023.10.0
BIN := $(VENV)/bin
# An idle worker takes over tests, since the long ones lie close together.
WORKERS := -n 2 --dist worksteal
SIMULATED := PYTHONPATH="$(CURDIR)/tests/simulated_cuda:$(CURDIR)"

.PHONY: demo test test-quick lint test-simulated simulation test-cuda gpu-report test-oldest install-newest test-newest

demo: $(VENV)/.demo
	@$(BIN)/python examples/focal_loss.py

# Bytecode first, since many tests start a process.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q lightning_gradguard benchmarks
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest $(WORKERS) -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs g++. See tests/simulated_cuda/README.md.
test-simulated: simulation
	$(SIMULATED) TEST_DEVICE=cuda $(BIN)/python -m pytest $(WORKERS) -m "not pinned and not host_only" $(ARGS)

simulation: $(VENV)/.dev
	$(SIMULATED) $(BIN)/python -c "import torch; torch.cuda.simulation"

# With the torch that is installed already: it must be a CUDA build, and the package's `dev` extra must be there.
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

test-cuda:
	TEST_DEVICE=cuda $(MAKE) test

test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH="$(OLDEST)"

install-newest:
	PYTHON="$(PYTHON)" .ci/install-newest

test-newest: install-newest
	.venv-newest/bin/python -m pytest $(WORKERS) $(ARGS)

# Torch goes in first and pinned, so that pip does not pick a newer build for the package's open range.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
