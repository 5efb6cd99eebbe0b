PYTHON ?= python3
BIN := .venv/bin
# The Python in which test-gpu runs its jobs. It needs a CUDA build of torch.
GPU_PYTHON ?= $(BIN)/python
CONTAINER_PACKAGES := docker.io docker-registry podman crun catatonit uidmap fuse-overlayfs

.PHONY: demo test lint test-slow test-warm test-frameworks test-containers test-gpu soak bench

demo: .venv/ready
	$(BIN)/sshlaunch run --local 2 examples/ddp_train.py

# Most tests wait on other processes, so more workers than cores pay off.
test: .venv/ready
	$(BIN)/python -m pytest -n 5 --dist worksteal -m 'not slow' --ignore tests/e2e/frameworks \
		--ignore tests/e2e/gpu_real --ignore tests/e2e/containers

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.harness.layout

test-slow: .venv/ready
	$(BIN)/python -m pytest -m slow --ignore tests/e2e/frameworks --ignore tests/e2e/gpu_real

test-warm: .venv/ready
	SSHLAUNCH_WARM=1 $(BIN)/python -m pytest -n 2 tests/e2e/launch tests/e2e/folders tests/e2e/debugging \
		tests/e2e/world tests/e2e/hook tests/e2e/function

test-frameworks: .venv/ready
	$(BIN)/python -m pytest tests/e2e/frameworks

# For Debian, as root.
test-containers: .venv/ready .venv-apptainer
	dpkg -s $(CONTAINER_PACKAGES) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
		$(CONTAINER_PACKAGES); }
	CI=true $(BIN)/python -m pytest tests/e2e/containers

.venv-apptainer:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge apptainer

test-gpu: export GPU_PYTHON := $(GPU_PYTHON)
test-gpu: .venv/ready
	$(BIN)/python -m pytest -v -s tests/e2e/gpu_real

soak: .venv/ready
	$(BIN)/python -m tests.sim.lifecycle
	$(BIN)/python -m tests.sim.queue
	$(BIN)/python -m tests.sim.folders
	$(BIN)/python -m tests.sim.exchange
	$(BIN)/python -m tests.sim.soak
	$(BIN)/python -m tests.sim.warm_soak
	$(BIN)/python -m tests.sim.healing_soak
	$(BIN)/python -m tests.sim.exchange_soak
	$(BIN)/python -m tests.sim.queue_soak

bench: .venv/ready
	$(BIN)/python -m benchmarks

# The default editable mode would add 20 ms to the start of every Python.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[torch,dev]' \
		--config-settings editable_mode=compat
	$(BIN)/python -c 'import compileall; compileall.compile_dir("sshlaunch", quiet=1)'
	touch $@
