PYTHON ?= python3
BIN := .venv/bin
CONFIG ?= configs/hopper.yaml

# `cpu`, a build like `cu130`, or the reason why none fits this machine.
ifndef CUDA_BUILD
CUDA_BUILD := $(shell PARITY_PADDLE_PYTHON='$(PARITY_PADDLE_PYTHON)' $(PYTHON) tools/choose_build.py)
endif
ifneq ($(words $(CUDA_BUILD)) $(filter cpu cu1%,$(CUDA_BUILD)),1 $(CUDA_BUILD))
$(error $(or $(CUDA_BUILD),$(PYTHON) did not run.) To choose yourself, set CUDA_BUILD to cpu, cu126, cu129 or cu130)
endif
GPU_BUILD := $(filter-out cpu,$(CUDA_BUILD))

# The suffix, such as +cu126, makes pip replace a PyTorch that was built for another CUDA.
TORCH ?= torch==2.13.0$(if $(TORCH_INDEX),,$(GPU_BUILD:%=+%))
# PyTorch's own CPU build is at https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
TORCH_FROM := $(or $(TORCH_INDEX),$(GPU_BUILD:%=https://download.pytorch.org/whl/%))
PADDLE_CUDA ?= $(GPU_BUILD)
PADDLE_INDEX ?= https://www.paddlepaddle.org.cn/packages/stable/$(PADDLE_CUDA)/
# These files name their build, so that a new driver or GPU brings a new installation.
INSTALLED := .venv/installed$(GPU_BUILD:%=-%)
PADDLE_INSTALLED := .venv/paddle/installed-$(PADDLE_CUDA)

OUT ?= reports/nightly/$(shell date -u +%Y%m%d-%H%M%S)
# The last night whose summary does not call it unfinished.
BASELINE ?= $(dir $(lastword $(shell grep -sL '^\*\*Unfinished' reports/nightly/*/summary.md)))

.PHONY: setup run test test-long lint nightly hunt attention bench cuda129

setup: $(INSTALLED) $(if $(GPU_BUILD),$(if $(PARITY_PADDLE_PYTHON),,$(PADDLE_INSTALLED)))

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' $(if $(TORCH_FROM),--index-url $(TORCH_FROM))
	$(BIN)/pip install -e '.[dev$(if $(GPU_BUILD),,$(comma)cpu)]'
	rm -f .venv/installed*
	touch $@

comma := ,

# Paddle's GPU wheels pin other NVIDIA libraries than PyTorch's, so it lives apart.
$(PADDLE_INSTALLED): | $(INSTALLED)
	$(PYTHON) -m venv --clear .venv/paddle
	.venv/paddle/bin/pip install setuptools 'paddlepaddle-gpu>=3' --extra-index-url $(PADDLE_INDEX) \
		|| { rm -rf .venv/paddle; exit 1; }
	touch $@

run: setup
	$(BIN)/parity run $(CONFIG) $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not long' $(ARGS)

test-long: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m long $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

nightly: setup
	$(BIN)/parity run configs/nightly.yaml --out '$(OUT)' $(ARGS) \
		$(if $(and $(BASELINE),$(wildcard $(BASELINE)/run.json)),--baseline '$(BASELINE)')

hunt: setup
	$(BIN)/parity hunt configs/hunts/nightly.yaml --seconds 300 --seed $(shell date -u +%Y%m%d) \
		--out '$(OUT)/hunt' $(ARGS)

# The hunt runs even if the config fails.
attention: setup
	$(BIN)/parity run attention --out '$(OUT)/attention' $(ARGS); status=$$?; \
	$(BIN)/parity hunt configs/hunts/attention.yaml --op attention --seconds 300 \
		--seed $(shell date -u +%Y%m%d) --out '$(OUT)/attention-hunt' $(ARGS) && exit $$status

bench: setup
	$(BIN)/pip install --quiet mmasim
	$(BIN)/python benchmarks/twin.py
	$(BIN)/python benchmarks/audit.py
	$(if $(GPU_BUILD),$(BIN)/python benchmarks/kernel.py)

# The toolchain on which host code in .cu files crashed nvcc, in Paddle's PR 79656.
CUDA129 ?= $(CURDIR)/.venv/cuda129
$(CUDA129)/bin/nvcc: | $(INSTALLED)
	micromamba create --yes --prefix $(CUDA129) --channel conda-forge cuda-nvcc=12.9 gxx_linux-64=13

cuda129: setup $(CUDA129)/bin/nvcc
	CUDA_HOME=$(CUDA129) NVCC_CCBIN=$(CUDA129)/bin/x86_64-conda-linux-gnu-g++ \
		$(BIN)/pytest tests/native/test_cuda_compiles.py --optimise-cuda
