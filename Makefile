# linfold also runs on later versions, but glum, which the tests compare with, has no build for them yet.
PYTHON ?= $(or $(shell command -v python$(file < .python-version)),python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test pytest test-slow differential parity lint bench docs kernels

demo: .venv/.runtime
	$(BIN)/linfold train --job examples/digits.toml --save digits.model
	$(BIN)/linfold predict digits.model sample:digits --keep digit --out predictions.csv
	@head -n 4 predictions.csv | cut -d, -f1-4

test: lint pytest

pytest: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m 'not slow'

test-slow: .venv/.dev
	$(BIN)/python -m pytest -m slow

differential: .venv/.dev
	$(BIN)/python -m tests.differential

parity: .venv/.dev
	LINFOLD_PARITY_CASES=100 $(BIN)/python -m pytest tests/parity

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.terms
	$(BIN)/python -m benchmarks.levels
	$(BIN)/python -m benchmarks.distinct
	$(BIN)/python -m benchmarks.neighbours
	$(BIN)/python -m benchmarks.lake
	$(BIN)/python -m benchmarks.interfaces
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.command
	$(BIN)/python -m benchmarks.cluster shares

docs: .venv/.runtime
	$(BIN)/python -m linfold.cli.reference > docs/job.md

kernels: .venv/.dev
	$(BIN)/python -m tests.usual_kernels

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.runtime

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[bench]'
	@touch $@ .venv/.runtime
