PYTHON ?= python3
BIN := .venv/bin
KERNEL := $(wildcard mmreplay/kernel/*.[ch])
# The release that the tests run against. `make test TORCH=torch` takes any.
TORCH ?= torch==2.13.0

.PHONY: demo test lint soak bench

demo: .venv/.atari
	$(BIN)/python examples/demo.py

test: .venv/.test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/.test
	$(BIN)/pytest -m soak -s

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.torch: | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)"
	@touch $@

.venv/.test .venv/.bench: .venv/.torch

.venv/.atari .venv/.test .venv/.bench: .venv/.%: pyproject.toml setup.py $(KERNEL) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
