# Each target makes the virtual environment and builds the package, if that is still to be done.

PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Each of the many processes that the tests start would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

GPUS := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU')
CUDA = $(if $(shell nvidia-smi 2>/dev/null | grep -E 'CUDA Version: 1[12]\.'),cuda12,cuda13)
TWO_GPUS := $(filter-out 0 1,$(GPUS))
COMPILED := pyproject.toml setup.py $(shell find src include -type f)

comma := ,
empty :=
space := $(empty) $(empty)
# A file whose name lists the extras that are installed.
installed = $(VENV)/installed-$(subst $(space),+,$(sort $(1) $(EXTRAS)))

.PHONY: demo test lint

demo: $(call installed,mpi $(if $(TWO_GPUS),$(CUDA)))
	cd examples/autograd && "$(BIN)/mpiexec" --hostfile host_file "$(BIN)/python" mnist_dist.py \
	    --device $(if $(TWO_GPUS),auto,cpu) --data ../../singa/datasets/mnist_sample \
	    --epochs 10 --lr 0.04

test: $(call installed,mpi test $(if $(filter-out 0,$(GPUS)),$(CUDA)))
	"$(BIN)/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
	    --no-loadscope-reorder $(PYTEST_FLAGS)

lint: $(call installed,mpi test lint)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/cython-lint" src include/singa/_core
	"$(BIN)/mypy"

$(VENV)/bin/pip:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/installed-%: $(COMPILED) | $(VENV)/bin/pip
	@echo "Building singa in $(VENV), which takes a minute or two"
	"$(BIN)/pip" install --quiet --disable-pip-version-check --editable ".[$(subst +,$(comma),$*)]"
	touch "$@"
