PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install run test test-faults test-image test-kernels gpu-check install-kernels install-transformers-4 lint fuzz bench

install: $(VENV)/.installed

run: $(VENV)/.installed
	$(BIN)/blockport serve $(ARGS)

# The tests that are marked slow run only where CI is set.
test: $(VENV)/.installed-dev
	@$(BIN)/python -m compileall -q cli service converters model src
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(if $(CI),,-m 'not slow') $(ARGS)

test-faults: $(VENV)/.installed-dev
	BLOCKPORT_FAULT_JOBS=100 $(BIN)/pytest tests/service/jobs/test_fault_injection.py $(ARGS)

test-image:
	PYTHON=$(PYTHON) .ci/image

test-kernels: install-kernels
	$(BIN)/pytest tests/model/kernels $(ARGS)

# This installs nothing, so that it runs on a cluster's node as it is.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

install-kernels: $(VENV)/.installed-kernels

install-transformers-4: $(VENV)/transformers-4/.installed

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

FUZZ_SECONDS ?= 60
fuzz: $(VENV)/.installed-dev
	$(PIP) atheris
	for target in header pytorch index metadata shards config config_text archive form xet; do \
		$(BIN)/python tests/fuzzing/fuzz.py $$target -max_total_time=$(FUZZ_SECONDS) || exit 1; \
	done

bench: $(VENV)/.installed
	$(PIP) matplotlib
	$(BIN)/python benchmarks/conversions.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "blockport needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# torch goes in first and alone, so that no other package chooses its build.
$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing blockport and torch into $(VENV); the first time takes a few minutes."
	$(PIP) torch
	$(PIP) --editable '.[torch]'
	$(BIN)/python -m compileall -q cli service converters model src
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[torch,dev]'
	touch $@

# Without their CUDA extensions, mamba-ssm and causal-conv1d need no compiler and serve only the tests.
# Such builds stay out of pip's cache, where a later install of the gpu extra would find them.
$(VENV)/.installed-kernels: $(VENV)/.installed-dev
	$(PIP) triton einops ninja setuptools wheel
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE CAUSAL_CONV1D_FORCE_BUILD=TRUE \
		$(PIP) --no-build-isolation --no-deps --no-cache-dir mamba-ssm causal-conv1d
	touch $@

# Version 4 needs older releases of the Hub client and of tokenizers, so it lives apart with those.
$(VENV)/transformers-4/.installed: | $(VENV)/.installed-dev
	$(PIP) --upgrade --no-deps --target $(@D) 'transformers==4.57.*' 'huggingface-hub<1' 'tokenizers<0.23'
	$(PIP) --upgrade --target $(@D) requests
	touch $@
