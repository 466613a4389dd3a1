PYTHON ?= python3
BIN ?= .venv/bin
PYTEST = $(BIN)/python -m pytest -q
CUDA_TESTS = tests/test_cuda_kernels.py tests/test_cuda_torch.py
# Point BIN at an environment that you set up yourself, and nothing is installed.
READY = $(if $(filter .venv/bin,$(BIN)),.venv/ready)

.PHONY: demo test lint test-gpu sanitize test-installs benchmark benchmark-gpu docs

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-deps nnbma==1.0.2
	touch $@

demo: $(READY)
	$(BIN)/python docs/examples/diabetes.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy polycore

# The simulator and Keras's backend are chosen at import, so each needs a run of its own.
test: lint
	NUMBA_ENABLE_CUDASIM=1 $(PYTEST) -n 2 tests/test_contract.py $(CUDA_TESTS)
	KERAS_BACKEND=torch $(PYTEST) -n 2 tests/test_contract.py tests/test_keras.py --interfaces keras
	KERAS_BACKEND=jax JAX_ENABLE_X64=1 $(PYTEST) -n 2 tests/test_contract.py --interfaces keras
	KERAS_BACKEND=jax $(PYTEST) tests/test_keras.py
	KERAS_BACKEND=tensorflow $(PYTEST) -n 2

test-gpu: $(READY)
	POLYCORE_REQUIRE_GPU=1 $(PYTEST) -n auto --maxprocesses 8 -m gpu \
		tests/test_gpu.py tests/test_contract.py $(CUDA_TESTS) tests/test_manual.py

sanitize: $(READY)
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--kernel-name kns=polycore $(BIN)/python -m tests.every_cuda_kernel || exit 1; \
	done

test-installs: $(READY)
	$(PYTEST) tests/installs.py

benchmark: $(READY)
	$(BIN)/python -m benchmarks

benchmark-gpu: $(READY)
	$(BIN)/python -m benchmarks gpu

docs: $(READY)
	$(BIN)/mkdocs build --strict
