PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Modules are compiled as they are imported, which is minutes less than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

CORE := $(shell find csrc -name '*.cpp' -o -name '*.h')
CORE_TESTS := $(shell find tests -name '*.cpp' -o -name '*.h')
PIP := "$(BIN)/python" -m pip install --quiet --no-compile --constraint constraints.txt
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir=build/extension

.PHONY: train heat pipeline fabric finetune sweep install clean lint format
.PHONY: test test-setup bytecode sanitized stand-in pytest test-long test-versions test-gpu
.PHONY: bench bench-train bench-network bench-setup bench-loss bench-shares
.PHONY: bench-faults bench-recovery

train: install
	python examples/gpt/train.py $(ARGS)

heat: install
	python examples/heat/train.py $(ARGS)

pipeline: install
	python examples/pipeline/train.py $(ARGS)

fabric: install
	python examples/fabric/train.py $(ARGS)

finetune: .venv/finetune
	python examples/finetune/train.py $(ARGS)

sweep: install
	python examples/sweep/train.py $(ARGS)

# pip and mypy each use one core, so the compiler works beside pip, and pytest beside mypy.
test:
	$(MAKE) --no-print-directory --jobs --keep-going lint pytest

# With lint, so that mypy fills its cache on the core that `bytecode` leaves idle.
test-setup: bytecode sanitized stand-in lint

# Or each of pytest's workers would compile the same modules, at the same time.
bytecode: .venv/dev
	python -c 'import lightning_ringstrategy, hydra, pytest, networkx, torch._inductor.compile_fx'

sanitized: .venv/tools
	python tests/csrc/core_builds.py

stand-in: .venv/dev
	python tests/harness/stand_in/build.py

# More workers than the two cores of CI, as many tests wait for a deadline.
pytest: .venv/dev sanitized
	python -m pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder --durations 20

test-long: .venv/dev
	python -m pytest -m long

test-versions:
	$(PYTHON) tests/other_versions.py $(ARGS)

# For a machine with no network, so it installs nothing. Asking CUDA itself would break forked ranks.
test-gpu: export PYTORCH_NVML_BASED_CUDA_CHECK = 1
test-gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA GPU")'
	$(PYTHON) -m pytest -m '' -k cuda tests/strategy/test_fabric.py \
		$(addprefix tests/backend/device/test_device_,hardware.py training.py)
	$(PYTHON) -m benchmarks.train --works gpu $(ARGS)

bench: install
	python -m benchmarks.all_reduce $(ARGS)

bench-train: .venv/finetune
	python -m benchmarks.train $(ARGS)

bench-network: install
	python -m benchmarks.network $(ARGS)

bench-setup: install
	python -m benchmarks.setup_time $(ARGS)

bench-loss: install
	python -m benchmarks.loss $(ARGS)

bench-shares: install
	python -m benchmarks.shares $(ARGS)

bench-faults: install
	python -m benchmarks.faults $(ARGS)

bench-recovery: install
	python -m benchmarks.recovery $(ARGS)

lint: .venv/dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	clang-format --dry-run --Werror $(CORE) $(CORE_TESTS)

format: .venv/dev
	ruff check --fix --quiet .
	ruff format .
	clang-format -i $(CORE) $(CORE_TESTS)

install: .venv/core

clean:
	rm -rf .venv build

# Hydra's parser comes as source, and the setuptools of a new venv is too old to build it.
.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) scikit-build-core pybind11 cmake ninja 'setuptools>=70.1'
	touch $@

# Editable, so only a change to the C++ needs a new build.
.venv/core .venv/dev: .venv/tools pyproject.toml CMakeLists.txt $(CORE)

.venv/core:
	$(INSTALL) --config-settings=cmake.define.RING_WERROR=OFF --editable '.[examples]'
	touch $@

.venv/finetune: .venv/core
	$(INSTALL) --editable '.[finetune]'
	touch $@

.venv/dev:
	$(INSTALL) --config-settings=cmake.define.RING_WERROR=ON --editable '.[dev]'
	touch .venv/core $@
