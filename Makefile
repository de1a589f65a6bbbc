# `make run` and `make test` set everything up in .venv. They need Python 3.11 or later, and PyPI.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
LOWEST := .cache/lowest
LOWEST_TESTS := tests/slide/test_odd_files.py tests/slide/test_variants.py \
	tests/pipeline/test_tile_store.py tests/test_annotations.py tests/cli/test_run.py::test_a_terminal_shows_a_progress_bar \
	tests/pipeline/test_cluster.py::test_a_cluster_gives_exactly_the_local_result
DEMO := .cache/CMU-1-Small-Region.svs
SLIDE ?= $(DEMO)
export SLIDE

.PHONY: run docs test test-lowest check bench gpu-check

run: $(VENV)/.core $(if $(filter $(DEMO),$(SLIDE)),$(DEMO))
	@if [ "$$SLIDE" = "$(DEMO)" ]; then echo "The demo slide is skin, not breast: it shows the outputs, not the accuracy."; fi
	$(BIN)/wsi-engine run "$$SLIDE" $(OPTIONS)

test: check docs $(VENV)/.tensorrt
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(TESTS)

# A quick part of the core's tests, on the lowest version of each library that pyproject.toml allows.
# Those make deprecated calls to their own dependencies, and imagecodecs cannot write the HTJ2K test file.
test-lowest: $(LOWEST)/.installed
	PYTHONDONTWRITEBYTECODE= $(LOWEST)/bin/pytest -p no:cacheprovider -W ignore::DeprecationWarning -k 'not htj2k' $(LOWEST_TESTS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

bench: $(VENV)/.dev
	@test -n "$(IMAGES)" || { echo "Give a folder of H&E images: make bench IMAGES=folder"; exit 2; }
	$(BIN)/python -m benchmarks "$(IMAGES)" $(OPTIONS)

gpu-check: $(VENV)/.gpu $(DEMO)
	WSI_ENGINE_NEED_GPU=1 $(BIN)/pytest tests/backends/test_suite.py
	$(BIN)/python -m benchmarks.gpu $(OPTIONS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(PIP) install --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(PIP) install --editable '.[dev]'
	touch $@ $(VENV)/.core

$(LOWEST)/.installed: pyproject.toml | $(BIN)/python
	$(PIP) install uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) hypothesis pytest pytest-timeout
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --editable '.[models]'
	touch $@

# TensorRT-RTX builds engines without a GPU, and the lean bindings show the runtime's names. The tests that need them
# skip where NVIDIA has no wheels.
$(VENV)/.tensorrt: | $(VENV)/.dev
ifeq ($(shell uname -sm),Linux x86_64)
	$(PIP) install --only-binary :all: 'cuda-bindings>=13,<14' 'tensorrt-rtx-cu13-libs==1.7.*' \
		'tensorrt-rtx-cu13-bindings==1.7.*' 'tensorrt-lean-cu13-libs==11.4.*' 'tensorrt-lean-cu13-bindings==11.4.*'
endif
	touch $@

$(VENV)/.gpu: pyproject.toml | $(VENV)/.dev
	@command -v nvidia-smi >/dev/null || { echo 'make gpu-check needs an NVIDIA GPU and its driver: nvidia-smi is missing.' >&2; exit 2; }
	$(PIP) install --editable '.[tensorrt]'
	touch $@

$(DEMO): | $(VENV)/.core
	$(BIN)/python scripts/fetch_demo_slide.py $@
