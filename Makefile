MODEL ?=
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# pip compiles no editable source. Where Python may not write bytecode, every rank would then compile it as it starts.
COMPILE := $(BIN)/python -m compileall -q cluster deploy lockstep workers
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder -rfEs

.PHONY: serve test test-quick lint

# Without a MODEL, deploy/commands/demo.py chooses one. ARGS come last, so that a -tp among them wins.
serve: .venv/runtime
	exec $(if $(MODEL),$(BIN)/lockstep,$(BIN)/python -m lockstep.deploy.commands.demo) serve $(MODEL) -tp auto $(ARGS)

# tests/scheduling.py says what each worker does.
test: .venv/dev
	$(PYTEST) --numprocesses 3 $(ARGS)

# For use between edits. It starts no Ray, and tests/conftest.py has the rule that chooses its files.
test-quick: .venv/dev
	$(PYTEST) --numprocesses 2 --quick -m 'not triton' $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Lockstep needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	$(COMPILE)
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	$(COMPILE)
	@touch $@ .venv/runtime
