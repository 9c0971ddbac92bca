# Every target sets up what it needs in .venv. To use another build of PyTorch, install it there first.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint test-isas test-haswell test-arm

demo: .venv/installed
	$(BIN)/mxtile demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The operator tests under each cap that this machine supports.
OPERATORS := $(addprefix tests/test_,$(addsuffix .py,isas quantize matmul grouped moe pairings attention decoder_kernels))
test-isas: .venv/installed-dev
	for isa in $$($(BIN)/python -c "from mxtile.cpu import isa; print(*isa.supported())"); do \
		echo $$isa; MXTILE_ISA=$$isa $(BIN)/pytest -n 2 $(OPERATORS) -k "not reference and not triton" || exit; \
	done

# These two run on x86-64 Debian, and need its qemu-user; test-arm also needs mmdebstrap.
EMULATED := -m pytest tests/test_isas.py tests/test_decoder_kernels.py -k "not any_processor"
test-haswell: .venv/installed-dev
	$(BIN)/python $(EMULATED)
	qemu-x86_64 -cpu Haswell $(BIN)/python $(EMULATED)

test-arm: build/arm/installed
	PYTHONPATH=src:build/arm/site qemu-aarch64 -cpu max -L build/arm/root build/arm/root/usr/bin/python3.11 $(EMULATED)

# PyPI's later wheels of PyTorch for Arm bring CUDA, and the kernels do not depend on its version.
ARM_PIP := $(BIN)/pip install --quiet --upgrade --target build/arm/site --python-version 3.11 --only-binary :all: \
	--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
build/arm/installed: | .venv/installed
	mkdir -p build/arm/root
	mmdebstrap --variant=extract --architectures=arm64 --include=python3.11,libstdc++6 bookworm build/arm/root
	$(ARM_PIP) --no-deps torch==2.9.1
	$(ARM_PIP) numba pytest hypothesis typing_extensions sympy
	touch $@

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip show --quiet torch || $(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
