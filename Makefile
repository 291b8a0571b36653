# The Python that .venv is made from: 3.11 gets megatron-core 0.16.1, and 3.12 or 3.13 gets 0.21.
PYTHON ?= python3
VENV ?= .venv
# The extras that a target needs installed.
EXTRAS ?= dev
# Test processes side by side. 0 runs the tests in pytest's own.
WORKERS ?= 2

# USE=python3 runs on that interpreter as it is, and installs nothing.
ifdef USE
RUN := $(USE)
else
RUN := $(VENV)/bin/python
RUNTIME := $(VENV)/.installed
TOOLS := $(VENV)/.installed-$(EXTRAS)
SIDE_INSTALLS := $(VENV)/transformers4 $(VENV)/trackers
endif
INSTALL := $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable
# A worker starts on a stretch of neighbouring tests, so few fixtures are made twice.
PYTEST := $(RUN) -m pytest --numprocesses $(WORKERS) --dist worksteal

# The tests start Python hundreds of times, and each start would compile the launcher again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install tools test test-slow test-all test-engine test-release test-gpu lint bench docs

run: $(RUNTIME)
	$(RUN) -m launcher optimizer=fused_ema_adamw $(ARGS)

install: $(RUNTIME)

tools: $(TOOLS)

test: $(TOOLS)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(TOOLS) $(SIDE_INSTALLS)
	$(PYTEST) -m slow $(ARGS)

test-all: $(TOOLS) $(SIDE_INSTALLS)
	$(PYTEST) $(ARGS)

test-engine: $(TOOLS)
	$(PYTEST) -m engine $(ARGS)

test-release: $(TOOLS)
	$(PYTEST) -m "engine and not slow or both_releases" $(ARGS)

test-gpu: $(TOOLS)
	$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device.')"
	$(RUN) -m pytest -m gpu $(ARGS)

lint: $(TOOLS)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

docs: $(TOOLS)
	$(RUN) -m mkdocs build

bench: $(TOOLS)
	@$(RUN) -m benchmarks $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Beside transformers 5, for the test that loads exports with it.
$(VENV)/transformers4: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $@ \
	    transformers==4.57.1 "huggingface-hub>=0.34,<1" "tokenizers>=0.22,<0.23"

# Apart, because SwanLab needs an older protobuf than constraints.txt has.
$(VENV)/trackers: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --no-warn-conflicts --target $@ \
	    mlflow-skinny==3.19.0 swanlab==0.10.8

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) ".[$*]"
	touch $@ $(VENV)/.installed
