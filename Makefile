# Each target makes the environment that it needs. PYTHON chooses the interpreter: 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint parity

demo: .venv/installed
	$(BIN)/pdg-jax --config demo --workdir runs/demo

test: .venv/installed
	$(BIN)/python -m pytest -q -n logical --maxprocesses 8 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch, timm and transformers take several GB, so they have an environment of their own.
parity: .venv-parity/installed
	.venv-parity/bin/python -m pytest -q -o addopts= --noconftest tests/parity

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e '.[dev]'
	touch $@

.venv-parity/installed: pyproject.toml
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python -m pip install -q -e '.[parity]'
	touch $@
