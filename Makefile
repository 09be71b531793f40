PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS)

# Tests start many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow gpu-check lint

run: .venv/.base
	$(BIN)/lrsearch run studies/quickstart.yaml

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

# These also need Chromium and PostgreSQL; .ci/run installs them.
test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# All that needs a real GPU, in one table: gpu-check.md.
gpu-check: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_check

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/.base
