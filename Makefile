# The supported Pythons, newest first.
VERSIONS := 3.14 3.13 3.12 3.11
UV := .tools/bin/uv
BIN := .venv/bin
SERVER := .venv/.server
READY := .venv/.ready
CUDA := .venv/.cuda
# The machine that `make wheels` gathers for.
FOR_PYTHON ?= 3.12
FOR_PROCESSOR ?= x86_64

# Each candidate is run: a pyenv shim may lead nowhere, and Debian ships `ensurepip` apart.
USABLE := -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))'
FIND_PYTHON := for python in $(or $(PYTHON),$(VERSIONS:%=python%) python3); do \
	$$python $(USABLE) 2>/dev/null && echo $$python && break; done
NO_PYTHON := joulewire needs Python 3.11 or newer, with venv: run make PYTHON=/path/to/python

# Once installed, the cuda extra stays, since it pins its own JAX.
SYNC := $(UV) sync --frozen --inexact --compile-bytecode --python .tools/bin/python \
	$(if $(wildcard $(CUDA)),--extra cuda)

.PHONY: demo test test-slow endurance test-gpu gpu-check card wheels lint bench

demo: $(SERVER)
	$(BIN)/joulewire demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

# Lists what it skips: without git history, that is every test of the release.
test-slow: $(READY)
	$(BIN)/pytest -q -rfEs -n 2 --dist loadfile -m 'slow and not cuda'

endurance: $(READY)
	ENDURANCE=full $(BIN)/pytest -q -s -m slow tests/service/server/test_endurance.py \
		tests/service/server/accounts

test-gpu: $(CUDA)
	$(BIN)/pytest -q -m gpu

# With WHEELS it runs in the machine's own Python, and needs no network.
gpu-check: $(if $(WHEELS),,$(if $(DRY_RUN),$(READY),card $(CUDA)))
	$(if $(WHEELS),$(or $(PYTHON),python3),$(BIN)/python) -m gpu_check $(STEPS) \
		$(if $(WHEELS),--wheels '$(WHEELS)') $(if $(FINDINGS),--findings '$(FINDINGS)') \
		$(if $(DRY_RUN),--dry-run)

# Comes before gigabytes of CUDA are downloaded.
card:
	@nvidia-smi -L || { echo 'gpu-check found no card; DRY_RUN=1 runs it on the CPU' >&2; exit 1; }

wheels: $(UV)
	gpu_check/gather-wheels '$(or $(WHEELS),.wheels)' $(FOR_PYTHON) $(FOR_PROCESSOR)

lint: $(READY)
	$(UV) lock --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some hosts set these two for old OpenBLAS builds; they would slow the NumPy that we compare with.
bench: $(READY)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

$(SERVER): pyproject.toml uv.lock $(UV)
	$(SYNC) --no-dev --extra server
	touch $@

$(READY): pyproject.toml uv.lock $(UV)
	$(SYNC)
	touch $@

$(CUDA): pyproject.toml uv.lock $(UV)
	$(SYNC) --extra cuda
	touch $@

$(UV):
	$(or $(shell $(FIND_PYTHON)),$(error $(NO_PYTHON))) -m venv --clear .tools
	.tools/bin/pip install --quiet 'uv>=0.13,<0.14'

# The Python that was chosen first is kept until PYTHON names another.
IDENTIFY := -c 'import sys; print(sys.base_prefix, sys.version)' 2>/dev/null
ifdef PYTHON
ifneq ($(shell $(PYTHON) $(IDENTIFY)),$(shell .tools/bin/python $(IDENTIFY)))
.PHONY: $(UV)
endif
endif
