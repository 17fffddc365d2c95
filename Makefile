PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo recipe test test-gpu test-slow test-stacks lint benchmark gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/verifier demo

recipe: install
	$(BIN)/python recipes/word_problems/run.py $(FLAGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests that need a GPU, on a stand-in for one. `make gpu-check` runs them on a real one.
test-gpu: install
	VERIFIER_TEST_STAND_IN=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m gpu

# With no micromamba, llama.cpp's tests need a llama-server on the PATH, and are skipped without one.
.venv/llama: | install
	if command -v micromamba >/dev/null; then micromamba create -qy -p $(abspath $@) -c conda-forge 'llama.cpp=9222=cpu*'; fi

test-slow: .venv/llama
	PATH="$$PATH:$(abspath .venv/llama/bin)" $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# These stacks' pins exclude ours, so only their own code is installed, beside the environment.
.venv/stacks: | install
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python --target $@ --platform manylinux1_x86_64 \
		openrlhf==0.11.2 verl==0.9.1 openpipe-art==0.5.23 arbor-ai==0.2.17
	$(BIN)/pip install --quiet --constraint constraints.txt aiohttp ray omegaconf codetiming pylatexenc

# ART needs Python 3.12. Only what its trajectories import is installed, and with no such Python its test is skipped.
.venv/art/installed: | install
	if python3.12 -c "" 2>/dev/null; then python3.12 -m venv $(@D); \
	elif command -v micromamba >/dev/null; then micromamba create -qy -p $(abspath $(@D)) -c conda-forge python=3.12 pip; \
	else exit 0; fi && \
	$(@D)/bin/pip install --quiet --no-deps openpipe-art==0.5.23 && \
	$(@D)/bin/pip install --quiet --no-warn-conflicts httpx tokenizers openai==2.54.0 anthropic==2.25.0 numpy orjson tqdm && \
	touch $@

test-stacks: .venv/stacks .venv/art/installed
	PYTHONPATH=.venv/stacks $(BIN)/pytest -m stacks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python scripts/benchmark.py

# Installs nothing, as a GPU machine may have no network. With no .venv it uses the environment that it is run in.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py $(FLAGS)
