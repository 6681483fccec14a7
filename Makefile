PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
BENCH_DATA ?= build/bench
PEERS ?= $(CURDIR)/build/peers

.PHONY: install frameworks demo test test-spark lint bench bench-dicom bench-data peers requirements

install: $(VENV)/.installed

# Adds PyTorch and TensorFlow. Without them, `make test` skips the tests that need them.
frameworks: $(VENV)/.installed-frameworks

demo: install
	$(BIN)/python -m pipelines.demo --output=demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses=8 --dist=worksteal --ignore=tests/cluster

test-spark: $(VENV)/.installed-test
	sh tests/cluster/run.sh $(BIN)/python

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Each benchmark runs beside the peers that `make peers` has installed, and without them otherwise.
peer = $(if $(wildcard $(PEERS)/$(2)/.installed),--$(1)=$(PEERS)/$(2)/bin/python)

# Whole commands are timed in a default install: the extras triple the time that Beam takes to import.
bench: $(VENV)/.installed-dev $(PEERS)/microtome/.installed
	$(BIN)/python -m benchmarks.slides $(SECTIONS) --data=$(BENCH_DATA) --python=$(PEERS)/microtome/bin/python \
		$(call peer,lazyslide,lazyslide) $(call peer,tiatoolbox,tiatoolbox) $(call peer,slideflow,slideflow) \
		$(call peer,cucim,cucim)
	$(BIN)/python -m benchmarks.launch --python=$(PEERS)/microtome/bin/python
	$(BIN)/python -m benchmarks.kernels --data=$(BENCH_DATA)
	$(BIN)/python -m benchmarks.limits

bench-dicom: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.dicom --data=$(MICROTOME_SAMPLE_DATA) $(call peer,peer_python,monai)
	$(BIN)/python -m benchmarks.nifti --data=$(MICROTOME_SAMPLE_DATA) $(call peer,peer_python,monai)
	$(BIN)/python -m benchmarks.segmentation --data=$(MICROTOME_SAMPLE_DATA) $(call peer,peer_python,med-imagetools)
	$(BIN)/python -m benchmarks.export --data=$(MICROTOME_SAMPLE_DATA)

bench-data: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.loaders
	$(BIN)/python -m benchmarks.repack
	$(BIN)/python -m benchmarks.bags
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.splits
	$(BIN)/python -m benchmarks.pca $(call peer,peer_python,pyspark)
	$(BIN)/python -m benchmarks.pca --format=csv --rows=300000 --columns=64 $(call peer,peer_python,pyspark)

peers: $(foreach name,lazyslide tiatoolbox slideflow cucim monai med-imagetools pyspark,$(PEERS)/$(name)/.installed)

$(PEERS)/microtome/.installed: requirements.txt
	$(MAKE) install VENV=$(@D)

$(PEERS)/%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(if $(filter slideflow,$*),$(@D)/bin/python -m pip install --quiet --no-deps slideflow==3.0.2)
	$(if $(filter cucim,$*),$(@D)/bin/python -m pip install --quiet --no-deps cucim-cu12==26.10.0)
	touch $@

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Microtome needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/python
	$(PIP) --only-binary=:all: --requirement requirements.txt
	$(PIP) --no-deps --editable .
	touch $@

# The tests import few of these modules, so compiling them all would take longer than it saves.
$(VENV)/.installed-test: requirements-test.txt $(VENV)/.installed
	$(PIP) --no-deps --no-compile --requirement $<
	touch $@

# PyPI's PyTorch for Linux loads most of CUDA even on a CPU. These are the parts that neither framework loads there.
UNLOADED := triton|libclang|cuda-.*|nvidia-(cuda-cccl|cusolver|nvtx)
$(VENV)/.installed-frameworks: requirements-dev.txt $(VENV)/.installed-test
	grep -Ev '^($(UNLOADED))==' $< > $(VENV)/frameworks.txt
	$(PIP) --no-deps --no-compile --requirement $(VENV)/frameworks.txt
	touch $@

# Everything, for the benchmarks. It is compiled so that no timing includes that; a few files are for other Pythons.
$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed-test
	$(PIP) --no-deps --no-compile --requirement $<
	-$(BIN)/python -m compileall -qq -j0 $(VENV)/lib
	touch $@

# Pins all three files again from pyproject.toml. Each holds the next, at the same versions.
PIN := $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version=3.11 --no-header --no-annotate
TESTED := --extra=gcp --extra=aws --group=dev
requirements: $(VENV)/.installed-test
	$(PIN) $(TESTED) --extra=embed --group=tensorflow-cpu --output-file=requirements-dev.txt
	$(PIN) $(TESTED) --constraint=requirements-dev.txt --output-file=requirements-test.txt
	$(PIN) --constraint=requirements-dev.txt --output-file=requirements.txt
