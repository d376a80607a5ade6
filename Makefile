PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test sanitize lint docs stubs fuzz mutants dev clean

# Compile a matrix product, run it (on the GPU if there is one), and compare it with NumPy.
demo: $(VENV)/.phobos
	@$(BIN)/python examples/demo.py

# For example: make test ARGS="--device cuda tests/kernels"
# Many tests start a process, so the bytecode is written first, even where Python has been told not to.
test: dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

# Run the tests marked `sanitized` on the GPU, under NVIDIA's compute-sanitizer. Any report is a failure.
SANITIZED = --error-exitcode 1 $(BIN)/python -m pytest -q --device cuda -m sanitized -k cuda $(ARGS)

sanitize: dev
	compute-sanitizer --tool memcheck --padding 256 --track-stream-ordered-races all $(SANITIZED)
	compute-sanitizer --tool racecheck $(SANITIZED)

# Kernels in the typed style must pass the checkers as a user runs them. One example needs PyTorch for that.
TYPED = $(filter-out $(shell $(BIN)/python -c 'import torch' 2> /dev/null || echo examples/python/swiglu.py), \
	$(wildcard examples/python/*.py) tests/lang/drafts.py)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file= --strict --follow-imports=silent --cache-dir=.mypy_cache/strict $(TYPED)
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python $(TYPED)

# Build the manual as a site, in build/site. A broken link, or a page that mkdocs.yml leaves out, is an error.
docs: $(VENV)/.phobos-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

# Write the stubs in src/phobos/lang again, from the built-ins' declarations and the library's source.
stubs: dev
	$(BIN)/python -m phobos.tools.stubs

# Compare generated programs with `cpu`. For example: make fuzz ARGS="--device cuda --count 1000 --seed 7"
fuzz: dev
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# Feed the parsers damaged examples. For example: make mutants ARGS="--kind ptx --count 2000"
mutants: dev
	PYTHONPATH=tests $(BIN)/python -m fuzz.mutants $(ARGS)

dev: $(VENV)/.phobos-dev

clean:
	rm -rf $(VENV) build dist .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.phobos: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

$(VENV)/.phobos-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e ".[dev]"
	@touch $@ $(VENV)/.phobos

$(VENV)/.phobos-docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e ".[docs]"
	@touch $@ $(VENV)/.phobos
