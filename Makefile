PYTHON ?= python3
BIN := .venv/bin
STUBS := proto
PACKAGES := -c 'import site; print(site.getsitepackages()[0])'
borrow = echo "import site; site.addsitedir('$$($(BIN)/python $(PACKAGES))')" > "$$($(1)/bin/python $(PACKAGES))/borrow.pth"

.PHONY: install demo test test-long test-oldest simulate chaos bench bench-install test-gpu faults-gpu test-deploy kubernetes lint proto check-proto

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest -n 2 --dist worksteal

test-long: install
	$(BIN)/pytest -n 2 -m 'long and not gpu' --dist worksteal

# The adapters, on the oldest frameworks that they support. The rest is borrowed from .venv.
test-oldest: .venv-oldest/installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-oldest/bin/python -m pytest -p xdist -p timeout -n 2 --dist worksteal \
		-m '$(OLDEST_TESTS) and not gpu' tests/integration/frameworks

OLDEST_TESTS ?= (not long or oldest)
.venv-oldest/installed: constraints-oldest.txt | .venv/installed
	$(PYTHON) -m venv --clear .venv-oldest
	$(call borrow,.venv-oldest)
	.venv-oldest/bin/pip install --quiet --requirement constraints-oldest.txt
	touch $@

simulate: install
	PYTHONPATH=tests $(BIN)/python -m simulation --runs 100000

# For another run: make chaos CHAOS='--seed 7 --faults 50 --device cuda'
chaos: install
	PYTHONPATH=tests $(BIN)/python -m support.chaos $(CHAOS)

# For some measures only: make bench BENCH='steady pauses --contestants elf ddp'
bench: bench-install
	$(BIN)/python -m benchmarks $(BENCH)
	$(if $(BENCH),,$(BIN)/python benchmarks/collectives.py)

bench-install: .venv-torchft/installed

# It borrows torch, elf and protobuf from .venv, so that all contestants run on the same libraries.
.venv-torchft/installed: | .venv/installed
	$(PYTHON) -m venv --clear .venv-torchft
	.venv-torchft/bin/pip install --quiet opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
	.venv-torchft/bin/pip install --quiet --no-deps torchft-nightly==2026.10.26
	.venv-torchft/bin/pip uninstall --quiet --yes protobuf
	$(call borrow,.venv-torchft)
	touch $@

# To use a Python that already has a CUDA build of torch: make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
GPU_JOBS ?= 4
GPU_RUN = PYTHONPATH=$(CURDIR)/proto:$(CURDIR)/controller:$(CURDIR)/worker:$$PYTHONPATH $(GPU_PYTHON)
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),install)
	$(GPU_RUN) -m pytest -m 'gpu and not whole_gpu' -n $(GPU_JOBS)
	$(GPU_RUN) -m pytest -m whole_gpu tests/integration/comm

faults-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),install)
	$(GPU_RUN) -m benchmarks gpu-faults --device cuda $(BENCH)

test-deploy: install
	PATH="$(CURDIR)/build/kubernetes/bin:$$PATH" $(BIN)/pytest -m deploy tests/deploy

# The programs that test-deploy needs.
kubernetes: build/kubernetes/bin/kube-apiserver

build/kubernetes/bin/kube-apiserver:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/kubernetes --override-channels --channel conda-forge \
		etcd kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Stubs from this old generator load on every protobuf release; newer ones would clash with users' images.
.venv-proto/installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<81'
	touch $@

proto: .venv-proto/installed
	PATH=$(CURDIR)/.venv-proto/bin:$$PATH .venv-proto/bin/python -W ignore -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) \
		proto/elf_proto/elf.proto

check-proto:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) proto STUBS=build/stubs
	for stub in build/stubs/elf_proto/*; do diff $$stub proto/elf_proto/ || exit; done
