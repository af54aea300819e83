PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := out/demo
SOURCES := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)

HOSTS := $(VENV)/hosts
HOST_REQUIREMENTS := benchmarks/host-requirements.txt
# Most tests are too small to keep several threads busy, so each core runs tests of its own.
PYTEST := -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
ONE_THREAD := OMP_NUM_THREADS=1
# Many tests start Python again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo hosts test test-ci test-hosts test-all lint format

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

# Other people's models, in an environment of their own that also sees ours.
$(HOSTS)/.installed: $(HOST_REQUIREMENTS) | $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(HOSTS)
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
		> "$$($(HOSTS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	$(HOSTS)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	$(HOSTS)/bin/python -m pip install --quiet --no-compile --no-deps $$(sed -n 's/^# no-deps://p' $<)
	rm -rf $(HOSTS)/lib/python*/site-packages/tests  # A host's own, which would hide ours.
	touch $@

hosts: $(HOSTS)/.installed

test: $(VENV)/.installed
	$(ONE_THREAD) $(BIN)/python $(PYTEST) -m "not (ci or triton or hosts or slow)"

# What `test` leaves out and CI has time for.
test-ci: $(VENV)/.installed
	$(ONE_THREAD) $(BIN)/python $(PYTEST) -m "(ci or triton) and not (hosts or slow)"

test-hosts: hosts
	$(ONE_THREAD) $(HOSTS)/bin/python -m pytest -q tests/inject -m "hosts and not slow"

test-all: $(VENV)/.installed hosts
	$(ONE_THREAD) $(HOSTS)/bin/python $(PYTEST)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
