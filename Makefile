PYTHON ?= python3
BIN := .venv/bin
CONFIG ?= configs/hopper.yaml

# "13.0" or the like where a GPU's driver answers, else empty.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9.]*\).*/\1/p')
TORCH ?= torch==2.13.0
# PyTorch's own CPU build is at https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=
PADDLE_CUDA ?= $(if $(filter 13.%,$(DRIVER)),cu130,$(if $(filter 12.9,$(DRIVER)),cu129,cu126))
PADDLE_INDEX ?= https://www.paddlepaddle.org.cn/packages/stable/$(PADDLE_CUDA)/

OUT ?= reports/nightly/$(shell date -u +%Y%m%d-%H%M%S)
# The last night whose summary does not call it unfinished.
BASELINE ?= $(dir $(lastword $(shell grep -sL '^\*\*Unfinished' reports/nightly/*/summary.md)))

.PHONY: setup run test lint nightly bench cuda129

setup: .venv/installed $(if $(DRIVER),$(if $(PARITY_PADDLE_PYTHON),,.venv/paddle/installed))

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(BIN)/pip install -e '.[dev$(if $(DRIVER),,$(comma)cpu)]'
	touch $@

comma := ,

# Paddle's GPU wheels pin other NVIDIA libraries than PyTorch's, so it lives apart.
.venv/paddle/installed: | .venv/installed
	$(PYTHON) -m venv .venv/paddle
	.venv/paddle/bin/pip install setuptools 'paddlepaddle-gpu>=3' --extra-index-url $(PADDLE_INDEX) \
		|| { rm -rf .venv/paddle; exit 1; }
	touch $@

run: setup
	$(BIN)/parity run $(CONFIG) $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

nightly: setup
	$(BIN)/parity run configs/nightly.yaml --out '$(OUT)' $(ARGS) \
		$(if $(and $(BASELINE),$(wildcard $(BASELINE)/run.json)),--baseline '$(BASELINE)')

bench: setup
	$(BIN)/pip install --quiet mmasim
	$(BIN)/python benchmarks/twin.py
	$(BIN)/python benchmarks/audit.py
	$(if $(DRIVER),$(BIN)/python benchmarks/kernel.py)

# The toolchain on which host code in .cu files crashed nvcc, in Paddle's PR 79656.
CUDA129 ?= $(CURDIR)/.venv/cuda129
$(CUDA129)/bin/nvcc: | .venv/installed
	micromamba create --yes --prefix $(CUDA129) --channel conda-forge cuda-nvcc=12.9 gxx_linux-64=13

cuda129: setup $(CUDA129)/bin/nvcc
	CUDA_HOME=$(CUDA129) NVCC_CCBIN=$(CUDA129)/bin/x86_64-conda-linux-gnu-g++ \
		$(BIN)/pytest tests/native/test_cuda_compiles.py
