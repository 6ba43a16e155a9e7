PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test tiny

demo: .venv/core
	@$(BIN)/python examples/demo.py

test: .venv/dev .venv/browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile

tiny: .venv/core
	PATH="$(CURDIR)/$(BIN):$$PATH" bash recipes/tiny/run.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@ .venv/core

# The playground's tests use the Chromium on PATH, or else Playwright's own.
.venv/browser: .venv/dev
	@command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } \
		|| $(BIN)/playwright install chromium
	@touch $@
