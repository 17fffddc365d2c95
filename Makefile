PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-stacks lint benchmark

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/verifier demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# These stacks' pins exclude ours, so only their own code is installed, beside the environment.
.venv/stacks: | install
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ --platform manylinux1_x86_64 \
		openrlhf==0.11.2 verl==0.9.1 openpipe-art==0.5.23 arbor-ai==0.2.17
	$(BIN)/pip install --quiet --constraint constraints.txt aiohttp ray omegaconf codetiming pylatexenc

test-stacks: .venv/stacks
	PYTHONPATH=.venv/stacks $(BIN)/pytest -m stacks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python scripts/benchmark.py
