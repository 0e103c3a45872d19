PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-torch test-keras lint

demo: .venv/.base
	$(BIN)/slopecap train --out runs/demo --minutes 1
	$(BIN)/slopecap sample runs/demo --out runs/demo/grid.png

# The two halves run side by side, on a thread each.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(MAKE) -j2 --no-print-directory test-torch test-keras

test-torch: .venv/.dev
	$(BIN)/pytest -q

test-keras: .venv/.dev
	for backend in jax tensorflow torch; do \
	  KERAS_BACKEND=$$backend $(BIN)/pytest -q tests/keras_backends || exit 1; \
	done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install -q -c constraints.txt -e ".[dev,hub,keras,tensorboard]"
	touch $@
