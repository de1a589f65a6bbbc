# `make run` and `make test` set everything up in .venv. They need Python 3.11 or later, and PyPI.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
DEMO := .cache/CMU-1-Small-Region.svs
SLIDE ?= $(DEMO)
export SLIDE

.PHONY: run test check bench

run: $(VENV)/.core $(if $(filter $(DEMO),$(SLIDE)),$(DEMO))
	@if [ "$$SLIDE" = "$(DEMO)" ]; then echo "The demo slide is skin, not breast: it shows the outputs, not the accuracy."; fi
	$(BIN)/wsi-engine run "$$SLIDE" $(OPTIONS)

test: check $(VENV)/.tensorrt
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(TESTS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(OPTIONS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(PIP) install --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(PIP) install --editable '.[dev]'
	touch $@ $(VENV)/.core

$(VENV)/.tensorrt: | $(VENV)/.dev
	touch $@

$(DEMO): | $(VENV)/.core
	$(BIN)/python scripts/fetch_demo_slide.py $@
