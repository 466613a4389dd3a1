PYTHON ?= python3
BIN ?= .venv/bin
OUT ?= build/gpu
PYTEST = $(BIN)/python -m pytest -q
EMULATED = POLYCORE_EMULATOR=1 $(PYTEST)
# Point BIN at an environment that you set up yourself, and nothing is installed.
READY = $(if $(filter .venv/bin,$(BIN)),.venv/ready)

.PHONY: demo test lint test-launches check-gpu test-gpu sanitize test-installs benchmark benchmark-gpu docs

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-deps nnbma==1.0.2
	touch $@

demo: $(READY)
	$(BIN)/python docs/examples/emulator.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy polycore
	$(BIN)/lint-imports

# The emulator and Keras's backend are chosen at import, so each needs a run of its own.
test: lint
	$(EMULATED) -n 2 tests/test_contract.py tests/test_cuda_*.py tests/emulator
	KERAS_BACKEND=torch $(PYTEST) -n 2 tests/test_contract.py tests/test_keras.py --interfaces keras
	KERAS_BACKEND=jax JAX_ENABLE_X64=1 $(PYTEST) -n 2 tests/test_contract.py --interfaces keras
	KERAS_BACKEND=jax $(PYTEST) tests/test_keras.py
	KERAS_BACKEND=tensorflow $(PYTEST) -n 2

test-launches: $(READY)
	$(EMULATED) -n auto tests/emulator/every_launch.py

check-gpu: $(READY)
	$(BIN)/python -m tests.card $(OUT)

test-gpu: $(READY)
	$(BIN)/python -m tests.card $(OUT) --only tests

sanitize: $(READY)
	$(BIN)/python -m tests.card $(OUT) --only sanitizers

test-installs: $(READY)
	$(PYTEST) tests/installs.py

benchmark: $(READY)
	$(if $(READY),$(BIN)/python -m pip install -q -r requirements-benchmarks.txt)
	$(BIN)/python -m benchmarks

benchmark-gpu: $(READY)
	$(BIN)/python -m benchmarks gpu

docs: $(READY)
	$(BIN)/mkdocs build --strict
