PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := $(shell find backends -name '*.[ch]')
FORMATTED := $(NATIVE) $(wildcard benchmarks/*.c backends/hwrt_cuda/kernels/* plugins/*/*/kernels/* tests/support/stand_in/*.cpp tests/support/stand_in/*.h tests/support/emulated/*.c)
OFFLINE_INSTALL := $(PYTHON) -m pip install --quiet --no-index --no-deps --target build/site
REPORT ?= build/gpu-report.md
GPU_PYTHON ?= 3.12
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-all test-slow oracles lint format bench gpu-check gpu-wheels constraints

demo: .venv/product
	$(BIN)/hwrt devices
	$(BIN)/hwrt run $(MODEL) "Why is the sky blue? Answer briefly." --device cpu --max-tokens 128

test: .venv/dev
	$(PYTEST) -m "not slow"

# Larger models, clean installs, the C kernels under ASan and UBSan, and the NEON ones under qemu.
test-slow: oracles
	$(PYTEST) -m slow

test-all: oracles test test-slow

# PyTorch, transformers, sentence-transformers and ONNX Runtime. The tests that need them skip without them.
oracles: .venv/oracles

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

# An OpenCL driver would count in the figures for memory and start-up.
bench: export HWRT_PLUGINS__DISABLE := opencl
bench: .venv/peer oracles
	$(BIN)/python benchmarks/versus_llama_cpp.py
	$(BIN)/python benchmarks/versus_onnx_runtime.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/concurrency.py
	$(BIN)/python benchmarks/embedding.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/gguf_accuracy.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/brick_families.py
	$(BIN)/python benchmarks/checking.py
	$(BIN)/python benchmarks/dispatch.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/routes.py
	$(BIN)/python benchmarks/gguf_start.py

# With .wheels it needs no network: it uses $(PYTHON), which must have PyTorch, CMake and the extras.
ifeq ($(wildcard .wheels/*.whl),)
gpu-check: oracles
	$(BIN)/python benchmarks/gpu_check.py $(REPORT)
else
gpu-check: export PYTHONPATH := $(CURDIR)/build/site
gpu-check:
	rm -rf build/site
	$(OFFLINE_INSTALL) .wheels/*.whl
	$(OFFLINE_INSTALL) --no-build-isolation .
	$(PYTHON) benchmarks/gpu_check.py $(REPORT)
endif

# All that hwrt and its tests need but NumPy, and the part of the extras that a machine for PyTorch tends to lack.
gpu-wheels: .venv/dev
	rm -rf .wheels
	$(BIN)/python -m pip download --quiet --constraint constraints.txt --dest .wheels --no-deps \
	  --only-binary=:all: --python-version $(GPU_PYTHON) \
	  $(foreach glibc,2_17 2_27 2_28,--platform manylinux_$(glibc)_x86_64) --platform manylinux2014_x86_64 \
	  annotated-doc annotated-types anyio gguf hypothesis idna iniconfig markdown-it-py mdurl ml_dtypes packaging \
	  pathspec platformdirs pluggy pydantic pydantic_core pygments pytest pytest-asyncio pyyaml rich \
	  scikit_build_core shellingham sortedcontainers typer typing-inspection typing_extensions xxhash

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
	$(INSTALL) --editable '.[all,dev]' $(addprefix --editable ,$(wildcard plugins/hwrt-*))
	@$(BIN)/python -m compileall -q hwrt backends
	@touch $@ .venv/product

.venv/oracles: constraints.txt | .venv/dev
	$(INSTALL) torch transformers sentence-transformers onnxruntime onnxscript
	@touch $@

# pip compiles llama.cpp for this processor, which takes 10 to 20 minutes.
.venv/peer: | .venv/dev
	$(INSTALL) 'llama-cpp-python[server]'
	@touch $@
