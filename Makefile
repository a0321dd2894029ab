PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL_STAMP := $(VENV)/.installed
DEV_INSTALL_STAMP := $(VENV)/.installed-dev

.PHONY: demo test lint install install-dev

demo: install
	$(BIN)/commutant explain ign
	$(BIN)/commutant check ign
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -n 2

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALL_STAMP)

install-dev: $(DEV_INSTALL_STAMP)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALL_STAMP): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(DEV_INSTALL_STAMP): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(INSTALL_STAMP)
