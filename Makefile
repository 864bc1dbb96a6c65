PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-slow endurance test-gpu lint bench

demo: $(READY)
	$(BIN)/joulewire demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

endurance: $(READY)
	ENDURANCE=full $(BIN)/pytest -q -s -m slow tests/service/test_endurance.py

test-gpu: $(READY)
	$(UV) sync --frozen --extra cuda
	$(BIN)/pytest -q -m gpu

lint: $(READY)
	$(UV) lock --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some hosts set these two for old OpenBLAS builds; they would slow the NumPy that we compare with.
bench: $(READY)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

$(READY): pyproject.toml uv.lock $(UV)
	$(UV) sync --frozen --inexact --compile-bytecode --python .tools/bin/python
	touch $@

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "joulewire needs Python 3.11 or newer: run make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.13,<0.14'
