PYTHON ?= python3
VENV ?= .venv
OLDEST ?= 3.11
NEWEST ?= 3.14
BIN := $(VENV)/bin
CODE := run.py expkit experiments gin_configs examples tests benchmarks tools

.PHONY: quickstart test test-quick test-versions lint reference docs

quickstart: $(VENV)/.installed
	$(BIN)/python run.py --gin_file=simclr.gin --mode=train_then_eval

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile expkit anew.
# The third worker uses a core while a test waits for a queue, a lock or a timeout.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q expkit experiments
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

test-quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m 'not slow'

# The oldest Python with every direct dependency at its floor, and the newest with the pinned versions. It needs uv.
test-versions:
	uv venv --clear --python $(OLDEST) build/floors
	uv pip install --python build/floors --resolution lowest-direct --editable '.[dev]'
	build/floors/bin/python -m pytest --numprocesses=2 --dist=loadfile -m 'not slow'
	uv venv --clear --python $(NEWEST) build/newest
	uv pip install --python build/newest --constraint constraints.txt --editable '.[dev]'
	build/newest/bin/python -m pytest --numprocesses=2 --dist=loadfile -m 'not slow'

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(VENV)/.installed
	$(BIN)/python -m tools.reference

docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $(VENV)/.installed $@
