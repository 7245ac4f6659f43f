PYTHON ?= python3
BIN := .venv/bin
KSERVE := .venv/kserve
TRANSFORMERS := .venv/transformers
PACKAGES := .venv/packages
OTHER_PYTHONS := EVO_TEST_KSERVE="$(CURDIR)/$(KSERVE)/bin/python" \
	EVO_TEST_TRANSFORMERS="$(CURDIR)/$(TRANSFORMERS)/bin/python" \
	EVO_TEST_PACKAGES="$(CURDIR)/$(PACKAGES)/bin/python"
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all lint bench soak diagram

demo: .venv/demo
	$(BIN)/python samples/demo.py

test: .venv/dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/dev $(KSERVE)/installed $(TRANSFORMERS)/installed $(PACKAGES)/installed
	$(OTHER_PYTHONS) $(PYTEST) -m slow

test-all: .venv/dev $(KSERVE)/installed $(TRANSFORMERS)/installed $(PACKAGES)/installed
	$(OTHER_PYTHONS) $(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev $(PACKAGES)/installed
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.targets
	$(BIN)/python -m benchmarks.opening
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.batching
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.stages
	$(BIN)/python -m benchmarks.cameras
	$(BIN)/python -m benchmarks.precision
	$(BIN)/python -m benchmarks.predictions
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.event_store
	$(PACKAGES)/bin/python -m benchmarks.dropin

soak: .venv/dev
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.serving_soak

diagram: .venv/dev
	$(BIN)/python grammar/diagram.py

# KServe pins many packages that Evo's tests use too, so it has an environment of its own.
$(KSERVE)/installed: Makefile
	$(PYTHON) -m venv $(KSERVE)
	$(KSERVE)/bin/pip install --quiet --disable-pip-version-check kserve==0.21.0 onnxruntime
	@touch $@

# optimum needs transformers 4, and so an older huggingface-hub than Evo does.
$(TRANSFORMERS)/installed: Makefile
	$(PYTHON) -m venv $(TRANSFORMERS)
	$(TRANSFORMERS)/bin/pip install --quiet --disable-pip-version-check torch==2.13.0 \
		transformers==4.57.6 optimum-onnx==0.1.0 onnxruntime onnxscript pillow
	@touch $@

# Packages that call onnxruntime, for `evo accelerate`. Some of their releases replace OpenCV.
$(PACKAGES)/installed: Makefile pyproject.toml
	$(PYTHON) -m venv $(PACKAGES)
	$(PACKAGES)/bin/pip install --quiet --disable-pip-version-check --editable '.[samples]' \
		nudenet==3.4.2 rapidocr==3.10.0
	@touch $@

# One stamp for each set of extras that has been installed.
EXTRAS_demo := samples,serve,video
EXTRAS_dev := dev
.venv/demo .venv/dev: .venv/%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Evo needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS_$*)]'
	@touch $@
