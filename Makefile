PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := $(shell find backends -name '*.[ch]')
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-all test-slow oracles lint format bench constraints

demo: .venv/product
	$(BIN)/hwrt devices
	$(BIN)/hwrt run $(MODEL) "Why is the sky blue? Answer briefly." --device cpu --max-tokens 128

test: .venv/dev
	$(BIN)/pytest -m "not slow"

# Larger models, clean installs, and the C kernels under ASan and UBSan.
test-slow: oracles
	$(BIN)/pytest -m slow

test-all: oracles test test-slow

# PyTorch and transformers. The tests that need them skip without them.
oracles: .venv/oracles

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/peer
	$(BIN)/python benchmarks/versus_llama_cpp.py
	$(BIN)/python benchmarks/footprint.py

# Record the versions in .venv as the tested ones.
constraints:
	{ echo "# The versions that CI tests with. Written by \`make constraints\`."; \
	  $(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools \
	  | sed 's/+cpu$$//'; } > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(INSTALL) --editable '.[all]'
	@$(BIN)/python -m compileall -q hwrt backends
	@touch $@

.venv/dev: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) $(wildcard plugins/*/pyproject.toml) | $(BIN)/python
	$(INSTALL) --editable '.[all,dev]' --editable plugins/hwrt-minimal
	@$(BIN)/python -m compileall -q hwrt backends
	@touch $@ .venv/product

.venv/oracles: constraints.txt | .venv/dev
	$(INSTALL) torch transformers
	@touch $@

# pip compiles llama.cpp for this processor, which takes 10 to 20 minutes.
.venv/peer: | .venv/dev
	$(INSTALL) llama-cpp-python
	@touch $@
