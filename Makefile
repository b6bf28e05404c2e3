PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= cuda12
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
IS_312 := import sys; sys.exit(sys.version_info < (3, 12))
GPU_PYTHON ?= $(shell $(BIN)/python -c '$(IS_312)' 2>/dev/null && echo $(BIN)/python || echo python3.12)
# Tests start many processes. Packages are installed with no bytecode, so the first import must be able to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu-check test test-all test-thorough lint docs

demo: $(VENV)/installed
	$(BIN)/python -m jaxcp.train demo

gpu-check: $(VENV)/installed-$(CUDA)
	$(BIN)/python benchmarks/gpu.py

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed-dev $(VENV)/gpu-compiler/installed
	$(PYTEST) -m "not thorough"

test-thorough: $(VENV)/installed-dev $(VENV)/gpu-compiler/installed
	$(PYTEST) -m thorough

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/python docs/generate_config.py > docs/config.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("jaxcp needs Python 3.11 or later: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-cuda%: pyproject.toml | $(BIN)/python
	@$(BIN)/python -c '$(IS_312)' || { \
		echo "jaxcp's GPU kernels need Python 3.12 or later, and $(VENV) has an older one. Make another:" \
			"make gpu-check PYTHON=python3.12 VENV=.venv-gpu" >&2; false; }
	$(BIN)/python -m pip install --quiet --editable ".[cuda$*]"
	touch $@ $(VENV)/installed

# In two steps, since the CUDA builds of torch pin an older Triton.
$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --editable ".[triton]"
	touch $@ $(VENV)/installed

# The extra `plan`, for the tests that compile for a GPU. It has an environment of its own: it needs Python 3.12, and
# JAX warns of a plugin with no GPU. Where it can't be made, the folder stays absent, and those tests skip.
$(VENV)/gpu-compiler/installed: pyproject.toml | $(BIN)/python
	rm -rf $(@D)
	@if [ "$$(uname)" = Linux ] && $(GPU_PYTHON) -c '$(IS_312)' 2>/dev/null; then \
		set -x; $(GPU_PYTHON) -m venv $(@D) && $(@D)/bin/python -m pip install --quiet --no-compile --editable ".[plan]" && \
		touch $@ || { rm -rf $(@D); false; }; \
	else \
		echo "Skipping the tests that compile for a GPU. They need Linux and Python 3.12 or later: make test-all GPU_PYTHON=..."; \
	fi
