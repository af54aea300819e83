PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := out/demo
SOURCES := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)

.PHONY: demo test test-ci test-triton test-all lint format

# The C++ is compiled again whenever it changes.
$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(VENV)/.installed
	rm -rf $(DEMO)
	$(BIN)/foldspeed train examples/demo $(DEMO) --preset tiny --steps 800 --seed 0
	$(BIN)/foldspeed predict examples/demo/alignments/d1cih__.a3m $(DEMO)/prediction --weights $(DEMO)
	$(BIN)/python examples/score.py $(DEMO)/prediction/*.pdb examples/demo/structures/d1cih__.pdb.gz --picture $(DEMO)/demo.png

test: $(VENV)/.installed
	$(BIN)/pytest -q -m "not ci and not triton and not slow"

# What `test` leaves out and CI has time for.
test-ci: $(VENV)/.installed
	$(BIN)/pytest -q -m "ci and not triton and not slow"

# The interpreter and the compiler each use one core.
test-triton: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m "triton and not slow" --numprocesses auto --maxprocesses 16 --dist worksteal

test-all: $(VENV)/.installed
	$(BIN)/pytest -q

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
