PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of interpreters, which would each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

PACKAGING := setup.py pyproject.toml
NATIVE := include/oarlock/abi.h $(shell find op_registry runtime/binding runtime/core sdk/adapters/ort \
	-name '*.cc' -o -name '*.h')
CXX_FILES = $(shell find benchmarks builtin_ops examples include op_registry runtime sdk tests \
	-name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.c')

.PHONY: demo test test-peers test-all test-gpu bench lint format peers clean
.NOTPARALLEL:

demo: $(VENV)/.oarlock  ## Build, check and time the examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.oarlock $(VENV)/.extra-test  ## The tests that every change must pass
	$(BIN)/pytest -n auto --dist worksteal

test-peers: $(VENV)/.oarlock $(VENV)/.extra-test peers  ## With the peers, what `make test` skipped
	$(BIN)/pytest -n auto --dist worksteal --last-skipped

test-all: $(if $(shell command -v bochs),build/bochs/vmlinuz)
test-all: $(VENV)/.oarlock $(VENV)/.extra-test  ## All the tests, the exhaustive ones too
	$(BIN)/pytest -n auto --dist worksteal -m ''

# Downloads nothing, and installs nothing into this Python: see docs/hardware.md for what it needs.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:  ## The tests and benchmarks that need a CUDA card
	$(GPU_PYTHON) tools/gpu_tests $(GPU_OPTIONS)

bench: $(VENV)/.oarlock $(VENV)/.extra-test peers  ## Speed, beside the peers; needs an idle machine
	$(BIN)/pytest benchmarks
	$(BIN)/python benchmarks/model_report.py

peers: $(VENV)/.extra-peers  ## Install the frameworks that some tests skip without

# mypy and import-linter read the package as it is installed, with its floors in one tree.
lint: $(VENV)/.extra-lint $(VENV)/.extra-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	rm -rf build/tree && $(BIN)/python setup.py --quiet build_py --build-lib build/tree
	MYPYPATH=build/tree $(BIN)/mypy -p oarlock
	PYTHONPATH=build/tree $(BIN)/lint-imports --no-cache

format: $(VENV)/.extra-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf $(VENV) build dist *.egg-info op_registry/*.so runtime/*.so

# The kernel that the tests of AVX-512 boot under Bochs. Debian's package is only unpacked.
build/bochs/vmlinuz:
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && apt-get download -qq $$(apt-cache depends linux-image-cloud-amd64 \
		| awk '/Depends: linux-image/ { print $$2 }')
	dpkg-deb --fsys-tarfile $(@D)/*.deb | tar -x -C $(@D) ./boot
	mv $(@D)/boot/vmlinuz-* $@
	rm -r $(@D)/boot $(@D)/*.deb

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.oarlock: $(PACKAGING) $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Installs the package's requirements and one extra's, without building the package. Most of their
# modules are never imported, so none is compiled ahead.
$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(BIN)/python tools/requirements.py $* > $@.txt
	$(BIN)/python -m pip install --quiet --no-compile --requirement $@.txt
	touch $@
