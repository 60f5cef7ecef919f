# Every target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest
# More workers than cores, because many tests wait for servers.
PARALLEL := --numprocesses 3 --dist loadfile
ISOLATED := $(BIN)/python -m tests.support.isolation
# Its output has no version check, and so runs on old and new protobuf. It has wheels up to Python 3.12.
GENERATOR := grpcio-tools==1.62.3
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc -Iprotos
LOCK := $(BIN)/uv pip compile --quiet --no-header --no-annotate --generate-hashes --python-version 3.11 \
	--python-platform x86_64-manylinux_2_36 $(UPGRADE)
LOWEST_SAMPLE := access.py cli.py monitoring.py operands.py processes.py sdk.py store.py wire.py

.PHONY: lock test-deploy demo test test-faults lint generate check-generated kernels test-cuda test-gpu examples bench bench-gpu
.PHONY: test-console test-cluster bench-cluster test-lowest test-levels

demo: $(VENV)/.base
	$(BIN)/tensorsift demo

test: $(VENV)/.test kernels
	$(PYTEST) $(PARALLEL)

# A sample of the kernel tests on the AVX2 and generic vector levels, where those are below the host's.
test-levels: $(VENV)/.test
	$(BIN)/python -m tests.kernels.levels

test-faults: $(VENV)/.test kernels
	$(PYTEST) --full tests/service/faults tests/service/tables tests/service/http tests/service/conformance \
		tests/service/test_limits.py

# It drives the Chromium that is on PATH, or that CHROMIUM names.
test-console: $(VENV)/.test $(VENV)/.browser kernels
	$(PYTEST) tests/console

kernels: $(VENV)/.base
	$(BIN)/tensorsift compile --device cpu

lint: $(VENV)/.lint check-generated
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

test-cuda: $(VENV)/.test $(VENV)/.cuda
	$(PYTEST) --numprocesses 2 --dist loadfile --backend ptx \
		tests/kernels tests/cuda tests/service/conformance tests/service/test_boosts.py \
		tests/service/test_key_index.py tests/service/test_snapshots.py tests/service/faults/test_devices.py \
		tests/service/tables/test_model.py

test-gpu: $(VENV)/.test $(VENV)/.cuda
	$(PYTEST) --backend gpu tests/kernels tests/cuda tests/service/conformance tests/service/test_concurrency.py \
		tests/service/test_boosts.py tests/service/test_key_index.py tests/service/test_snapshots.py tests/service/faults/test_devices.py \
		tests/service/tables/test_model.py

# The oldest version of each dependency that pyproject.toml allows. test-deploy does so for the SDK alone.
test-lowest: .venv-lowest/.base
	.venv-lowest/bin/tensorsift compile --device cpu
	.venv-lowest/bin/python -m pytest $(PARALLEL) $(addprefix tests/service/test_,$(LOWEST_SAMPLE)) \
		$(addprefix tests/service/faults/test_,backup.py format.py load.py network.py) \
		$(addprefix tests/service/tables/test_,cli.py requests.py) \
		$(addprefix tests/service/http/test_,calls.py json.py)

examples: $(VENV)/.test $(VENV)/.peers kernels
	$(PYTEST) tests/examples

# For example: make bench ARGS="sweep --only topk", or ARGS=--record.
bench: $(VENV)/.peers $(VENV)/.browser .venv-kserve/.base build/redis/.base build/postgres/.base kernels
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/.peers $(VENV)/.cuda
	$(PIP) --group gpu-peers
	$(BIN)/python -m benchmarks gpu $(ARGS)

# Ray probes cloud metadata addresses, so these run in a network namespace that has only loopback.
test-cluster: $(VENV)/.test $(VENV)/.ray $(VENV)/.cuda kernels
	$(ISOLATED) $(PYTEST) tests/cluster

bench-cluster: $(VENV)/.ray kernels
	$(ISOLATED) $(BIN)/python -m benchmarks.cluster $(ARGS)

test-deploy: $(VENV)/.test $(VENV)/.deploy build/deploy/.tools
	$(BIN)/python -m tests.deploy.confine $(PYTEST) --timeout 1200 tests/deploy # The first test builds the image.

generate: OUT := client
generate: .venv-proto/.base
	$(PROTOC) --python_out=$(OUT) --pyi_out=$(OUT) protos/tensorsift/v1/*.proto
	$(PROTOC) --grpc_python_out=$(OUT) protos/tensorsift/v1/service.proto protos/tensorsift/v1/table.proto

check-generated:
	rm -rf build/generated && mkdir -p build/generated
	$(MAKE) --no-print-directory generate OUT=build/generated
	diff -r -x __init__.py -x __pycache__ build/generated/tensorsift/v1 client/tensorsift/v1

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.deploy $(VENV)/.browser $(VENV)/.peers: $(VENV)/.%: $(VENV)/.base
	$(PIP) --group $*
	touch $@

$(VENV)/.cuda $(VENV)/.ray: $(VENV)/.%: $(VENV)/.base
	$(PIP) -e ".[$*]"
	touch $@

.venv-lowest/.base: pyproject.toml | $(VENV)/.deploy
	$(PYTHON) -m venv --clear .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
		--only-binary :all: --no-binary tensorsift -e .
	$(BIN)/uv pip install --quiet --python .venv-lowest pytest pytest-timeout pytest-xdist
	touch $@

.venv-proto/.base:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet --disable-pip-version-check $(GENERATOR) "setuptools<81"
	touch $@

# A peer of the wire benchmark. It pins an older protobuf.
.venv-kserve/.base:
	$(PYTHON) -m venv .venv-kserve
	.venv-kserve/bin/pip install --quiet --disable-pip-version-check "kserve==0.21.*"
	touch $@

# A peer of the look-up benchmark, from conda-forge. To use another, set REDIS_SERVER to its path.
build/redis/.base:
	$(if $(REDIS_SERVER),mkdir -p $(@D),micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge redis-server)
	$(if $(REDIS_SERVER),,touch $@)

# A peer of the table benchmark, from conda-forge. To use another, set POSTGRES_BIN to the folder of its programs.
build/postgres/.base:
	$(if $(POSTGRES_BIN),mkdir -p $(@D),micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge postgresql pgvector)
	$(if $(POSTGRES_BIN),,touch $@)

# The images' dependencies. Versions stay as they are, unless UPGRADE=--upgrade.
lock: $(VENV)/.deploy
	$(LOCK) pyproject.toml -o deploy/requirements/cpu.txt
	$(LOCK) pyproject.toml --extra cuda -c deploy/requirements/cpu.txt -o deploy/requirements/cuda.txt
	$(LOCK) pyproject.toml --extra ray -c deploy/requirements/cpu.txt -o deploy/requirements/ray.txt
	echo hatchling | $(LOCK) - -c deploy/requirements/cpu.txt -o deploy/requirements/build.txt

build/deploy/.tools: tests/deploy/tools.sh
	$< $(@D)
	touch $@
