PYTHON ?= python3
BIN := .venv/bin
# Each worker has a core, so threads of the BLAS and of PyTorch would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=worksteal
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
NATIVE := $(shell find backends -name '*.[ch]')
FORMATTED := $(NATIVE) $(wildcard benchmarks/*.c backends/hwrt_cuda/kernels/* plugins/*/*/kernels/* tests/support/stand_in/*.cpp tests/support/stand_in/*.h tests/support/emulated/*.c)
REPORT ?= build/gpu-report.md
GPU_PYTHON ?= 3.12
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# The tests start hundreds of interpreters, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
# Tests and benchmarks import ONNX Runtime, which would otherwise send usage events.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-all test-slow oracles lint format bench gpu-check gpu-wheels constraints

demo: .venv/product
	$(BIN)/hwrt devices
	$(BIN)/hwrt run $(MODEL) "Why is the sky blue? Answer briefly." --device cpu --max-tokens 128

test: .venv/dev
	$(PYTEST) -m "not slow and not cuda"

# Larger models, clean installs, CUDA, the C kernels under ASan and UBSan, and the NEON ones under qemu.
test-slow: oracles
	$(PYTEST) -m "(slow or cuda) and not exhaustive"

# Every test, with the sweeps of which the others run a sample.
test-all: oracles
	$(PYTEST)

# PyTorch, transformers, sentence-transformers, PEFT, skl2onnx and ONNX Runtime. The tests that need them skip without them.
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

# An OpenCL driver or ONNX Runtime would count in the figures for memory and start-up.
bench: export HWRT_PLUGINS__DISABLE := opencl,ort
bench: .venv/peer .venv/openvino oracles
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
	$(BIN)/python benchmarks/call_path.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/routes.py
	$(BIN)/python benchmarks/subgraphs.py
	$(BIN)/python benchmarks/gguf_start.py
	$(BIN)/python benchmarks/expert_cache.py

# With .wheels it needs no network, and uses the machine's own $(PYTHON). STAGES="tests models" chooses stages.
GPU_CHECK = benchmarks/gpu_check.py $(REPORT) $(if $(STAGES),--stages $(STAGES))
ifeq ($(wildcard .wheels/*.whl),)
gpu-check: oracles
	$(BIN)/python $(GPU_CHECK)
else
gpu-check:
	$(PYTHON) $(GPU_CHECK)
endif

gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py $(GPU_PYTHON)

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

# Without its dependencies, one of which sends usage events.
.venv/openvino: | .venv/dev
	$(INSTALL) --no-deps openvino
	@touch $@

# pip would compile 190 MB of Python. The import compiles the part that gets used.
.venv/oracles: constraints.txt | .venv/dev
	$(INSTALL) --no-compile torch transformers sentence-transformers peft onnxruntime onnxscript skl2onnx sentencepiece httpx
	$(INSTALL) --no-compile --no-deps silero-vad
	@$(BIN)/python -c "import onnxruntime, onnxscript, peft, sentence_transformers"
	@touch $@

# pip compiles llama.cpp for this processor, which takes 10 to 20 minutes.
.venv/peer: | .venv/dev
	$(INSTALL) 'llama-cpp-python[server]'
	@touch $@
