PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/slopecap train --out runs/demo --minutes 1
	$(BIN)/slopecap sample runs/demo --out runs/demo/grid.png

test: .venv/.dev
	$(BIN)/pytest -q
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
