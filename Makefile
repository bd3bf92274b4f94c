PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
RUNTIMES := .venv/runtimes

.PHONY: install quickstart test test-runtimes lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

quickstart: $(READY)
	$(BIN)/tooltune train quickstart

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -q -m "not runtimes"

test-runtimes: $(READY) $(RUNTIMES)/bin
	PATH="$(CURDIR)/$(RUNTIMES)/bin:$$PATH" $(BIN)/pytest -q -m runtimes

# Each has an environment of its own: they bring different builds of ggml, and Ollama crashes on llama.cpp's.
$(RUNTIMES)/bin:
	micromamba create -y -q -p "$(CURDIR)/$(RUNTIMES)/llama.cpp" --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
	micromamba create -y -q -p "$(CURDIR)/$(RUNTIMES)/ollama" --override-channels -c conda-forge 'ollama=0.24.0=cpu*'
	mkdir -p "$@"
	ln -sf ../llama.cpp/bin/llama-server ../llama.cpp/bin/llama-quantize ../ollama/bin/ollama "$@"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
