PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow lint

demo: .venv/installed
	$(BIN)/coldbelief demo --out demo-run/$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-extras
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m "not slow"

test-slow: .venv/installed-extras
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow

lint: .venv/installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-extras: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[all,dev]"
	touch $@ .venv/installed
