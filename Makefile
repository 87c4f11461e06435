PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TRAIN ?= algo=mappo task=vmas/navigation
MARKS ?= not slow

.PHONY: train test test-all pytest lint docs

train: .venv/installed
	$(BIN)/trl-marl train $(TRAIN)

test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest docs

test-all:
	$(MAKE) --no-print-directory test MARKS=

pytest: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet -m "$(MARKS)"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy

docs: .venv/installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[all,dev]'
	touch .venv/installed $@
