# A target makes any virtual environment that it needs. The large ones live outside the checkout, and are reused.
PYTHON ?= python3
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/torch-fabric
VENV := .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
RUNTIME := numpy fsspec click lightning-utilities typing-extensions
TESTING := psutil pytest pytest-timeout pytest-xdist safetensors
# With --quiet twice, pip prints only errors.
INSTALL := pip install --quiet --quiet

# What leans on torch's internals or on its file formats runs again on the oldest and newest Python and torch.
BY_VERSION := core comm/test_collectives_contract.py data/test_fetching.py data/test_map_style.py \
	$(patsubst %,step/test_%.py,final_gradients step_contract torchscript unused_parameters wrappers) \
	$(patsubst %,strategies/test_%.py,empty_init fsdp_loops fsdp_traffic local_tensors sharded_random sharding) \
	$(patsubst %,strategies/test_%.py,context_parallel full_parameters tensor_parallel zero_optimizers) \
	$(patsubst %,checkpoint/test_%.py,files format metadata optimizers partial_reads released strategies)
# What moves tensors, or draws random numbers on a device, runs again on simulated GPUs.
BY_DEVICE := step strategies comm/test_collectives_contract.py \
	$(patsubst %,data/test_%.py,default_device rank_random uneven_steps) \
	$(patsubst %,checkpoint/test_%.py,devices exporting pretrained resume strategies)
# For a release, all of these run in both places.
CORE := core step strategies data checkpoint comm/test_collectives_contract.py
# The development environment has every optional package, so there a test that cannot import one fails.
PYTEST := -m pytest --require-packages
TWO_WORKERS := -n 2 --dist worksteal
GPUSIM := $(BIN)/python -m tests_fabric.gpusim

export TPU_SKIP_MDS_QUERY := 1
export AWS_EC2_METADATA_DISABLED := true
# The tests start thousands of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Most ranks are forks of pytest. With its heap in huge pages, they start and end in about half the time.
FORKING := test test-slow test-gpu-sim test-oldest test-newest
$(FORKING): export GLIBC_TUNABLES := glibc.malloc.hugetlb=1
$(FORKING): export PYTHONMALLOC := malloc

.PHONY: demo test test-slow test-gpu-sim test-oldest test-newest test-cluster test-compat test-xla test-horovod
.PHONY: test-matrix test-one-gpu lint docs bench environments
.SILENT: $(VENV)/.base $(VENV)/.demo $(VENV)/.dev

demo: $(VENV)/.demo
	$(BIN)/fabric run --devices 2 --accelerator cpu examples/digits.py

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(TWO_WORKERS) --timeout 300

# Many of these wait for a timeout, so two cores have room for more workers.
test-slow: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -n 4 --dist worksteal --timeout 1200 -m slow

# Needs g++. See tests_fabric/gpusim/README.md.
test-gpu-sim: $(VENV)/.dev
	$(GPUSIM) $(PYTEST) $(TWO_WORKERS) --timeout 300 -m 'cuda or simulated'
	$(GPUSIM) $(PYTEST) $(TWO_WORKERS) --timeout 300 --on-gpus -m 'not (cuda or simulated or slow)' \
		$(addprefix tests_fabric/,$(BY_DEVICE))
	$(GPUSIM) --devices 8 $(PYTEST) --timeout 300 --on-gpus tests_fabric/strategies/test_mesh.py \
		tests_fabric/experts/test_costs.py -k eight_ranks
	$(GPUSIM) --device-type npu $(PYTEST) --timeout 300 -m 'npu or simulated'
	$(GPUSIM) --device-type tpu $(PYTEST) --timeout 300 -m 'tpu or simulated'

# Needs a real GPU, and a $(PYTHON) whose torch can use it. Nothing is installed.
test-one-gpu:
	$(PYTHON) -m tests_fabric.one_gpu

# These need micromamba: conda-forge has a small CPU build of torch for each Python.
test-oldest test-newest: test-%: $(ENVS)/%/.ready
	$(ENVS)/$*/bin/python -m pytest $(TWO_WORKERS) --timeout 300 $(addprefix tests_fabric/,$(BY_VERSION))

# For a release.
test-matrix:
	$(MAKE) test-gpu-sim test-oldest test-newest BY_VERSION='$(CORE)' BY_DEVICE='$(CORE)'

# Needs root, and the Debian packages that .ci/run installs. A file stays with one worker, so there is only one SLURM.
test-cluster: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -n 2 --dist loadfile --timeout 300 tests_fabric/cluster

test-compat: $(ENVS)/peers/.ready
	$(ENVS)/peers/bin/python $(PYTEST) $(TWO_WORKERS) --timeout 600 tests_fabric/compat

test-xla: $(ENVS)/xla/.ready
	bash tests_fabric/xla/run.sh $(ENVS)/xla/bin/python

test-horovod:
	bash tests_fabric/horovod/run.sh $(PYTHON) $(ENVS)/horovod

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

bench: $(ENVS)/peers/.ready
	$(ENVS)/peers/bin/python -m benchmarks --write

environments: $(VENV)/.dev $(foreach name,peers xla oldest newest,$(ENVS)/$(name)/.ready)

$(VENV)/.base:
	echo 'Installing torch in $(VENV). This happens once, and can take a few minutes.'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(INSTALL) --upgrade pip
	$(BIN)/$(INSTALL) $(TORCH)
	touch $@

$(VENV)/.demo: pyproject.toml | $(VENV)/.base
	$(BIN)/$(INSTALL) -e . scikit-learn tqdm
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.base
	$(BIN)/$(INSTALL) -e '.[dev]'
	touch $@

$(ENVS)/peers/.ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) $(TORCH)
	$(@D)/bin/$(INSTALL) $(RUNTIME) $(TESTING) 'lightning>=2.6,<2.7' accelerate matplotlib mlflow-skinny \
		tensorboard transformers wandb
	touch $@

$(ENVS)/xla/.ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) torch==2.9.0 torch_xla==2.9.0 $(RUNTIME) $(TESTING) scikit-learn tqdm
	touch $@

$(ENVS)/oldest/.ready: VERSIONS := python=3.10 pytorch-cpu=2.9
$(ENVS)/newest/.ready: VERSIONS := python=3.13 pytorch-cpu
$(ENVS)/oldest/.ready $(ENVS)/newest/.ready: Makefile
	micromamba create --quiet --yes --prefix $(@D) --channel conda-forge $(VERSIONS) pip
	$(@D)/bin/$(INSTALL) $(RUNTIME) $(TESTING)
	touch $@
