PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install quickstart test lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

quickstart: $(READY)
	$(BIN)/tooltune train quickstart

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
