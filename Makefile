# Each target sets up what it needs. Nothing is installed outside this folder.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
# The tests mostly wait, so more workers than cores pay off.
WORKERS ?= 4
# Passed to pytest or to the benchmark, as in: make test ARGS="-k sqlite"
ARGS ?=

PINS := packaging/constraints.txt
# Through the environment, the pins reach the build backend too.
INSTALL := PIP_CONSTRAINT=$(PINS) PIP_BUILD_CONSTRAINT=$(PINS)
PIP := -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test lint format bench
.NOTPARALLEL:

help:
	@echo "make demo     three agents clear their caches"
	@echo "make test     the tests, on SQLite and on the servers that are installed"
	@echo "make lint     ruff, mypy and import-linter"
	@echo "make format   let ruff fix what it can"
	@echo "make bench    time broadcasts beside the peers"

demo: $(VENV)/.base
	$(VENV)/bin/distrib demo

test: $(VENV)/.dev
	$(VENV)/bin/pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

format: $(VENV)/.dev
	$(VENV)/bin/ruff format
	$(VENV)/bin/ruff check --fix

bench: $(BENCH_VENV)/.peers
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/bin/pip $(BENCH_VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("distrib needs Python 3.11 or newer: name one with PYTHON=")'
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/.base: pyproject.toml $(PINS) | $(VENV)/bin/pip
	$(INSTALL) $(VENV)/bin/python $(PIP) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml $(PINS) | $(VENV)/bin/pip
	$(INSTALL) $(VENV)/bin/python $(PIP) -e '.[dev]'
	@touch $@ $(VENV)/.base

$(BENCH_VENV)/.peers: pyproject.toml $(PINS) benchmarks/requirements.txt | $(BENCH_VENV)/bin/pip
	$(INSTALL) $(BENCH_VENV)/bin/python $(PIP) -e '.[dev]' -r benchmarks/requirements.txt
	@touch $@
