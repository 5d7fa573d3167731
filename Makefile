PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CORE := $(shell find csrc -name '*.cpp' -o -name '*.h')
CORE_TESTS := $(wildcard tests/core/*.cpp tests/core/*.h)
PIP := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt

.PHONY: train test test-long bench lint format install clean

train: install
	python examples/gpt/train.py $(ARGS)

test: lint
	python -m pytest

test-long: .venv/dev
	python -m pytest -m long

bench: install
	python -m benchmarks.all_reduce $(ARGS)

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

.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) scikit-build-core pybind11 cmake ninja
	touch $@

# Editable, so only a change to the C++ needs a new build.
.venv/core: .venv/tools pyproject.toml CMakeLists.txt $(CORE)
	$(PIP) --no-build-isolation --config-settings=build-dir=build/extension --editable '.[examples]'
	touch $@

.venv/dev: .venv/core
	$(PIP) --no-build-isolation --config-settings=build-dir=build/extension --config-settings=cmake.define.RING_WERROR=ON \
		--editable '.[dev]'
	touch $@
