PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH_DATA ?= build/bench
PEERS ?= $(CURDIR)/build/peers

.PHONY: install demo test test-spark lint bench bench-dicom bench-data peers requirements

install: $(VENV)/.installed

demo: install
	$(BIN)/python -m pipelines.demo --output=demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses=8 --dist=loadfile --ignore=tests/cluster

test-spark: $(VENV)/.installed-dev
	sh tests/cluster/run.sh $(BIN)/python

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Each benchmark runs beside the peers that `make peers` has installed, and without them otherwise.
peer = $(if $(wildcard $(PEERS)/$(2)/.installed),--$(1)=$(PEERS)/$(2)/bin/python)

# Whole commands are timed in a default install: the extras triple the time that Beam takes to import.
bench: $(VENV)/.installed-dev $(PEERS)/microtome/.installed
	$(BIN)/python -m benchmarks.slides $(SECTIONS) --data=$(BENCH_DATA) --python=$(PEERS)/microtome/bin/python \
		$(call peer,lazyslide,lazyslide) $(call peer,tiatoolbox,tiatoolbox) $(call peer,slideflow,slideflow)
	$(BIN)/python -m benchmarks.launch --python=$(PEERS)/microtome/bin/python
	$(BIN)/python -m benchmarks.kernels --data=$(BENCH_DATA)
	$(BIN)/python -m benchmarks.limits

bench-dicom: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.dicom --data=$(MICROTOME_SAMPLE_DATA) $(call peer,peer_python,monai)

bench-data: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.loaders
	$(BIN)/python -m benchmarks.repack
	$(BIN)/python -m benchmarks.bags
	$(BIN)/python -m benchmarks.pca $(call peer,peer_python,pyspark)
	$(BIN)/python -m benchmarks.pca --format=csv --rows=300000 --columns=64 $(call peer,peer_python,pyspark)

peers: $(foreach name,lazyslide tiatoolbox slideflow monai pyspark,$(PEERS)/$(name)/.installed)

$(PEERS)/microtome/.installed: requirements.txt
	$(MAKE) install VENV=$(@D)

$(PEERS)/%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(if $(filter slideflow,$*),$(@D)/bin/python -m pip install --quiet --no-deps slideflow==3.0.2)
	touch $@

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Microtome needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --only-binary=:all: --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --editable .
	touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt
	touch $@

# Pins both files again from pyproject.toml.
PIN := $(BIN)/uv pip compile pyproject.toml --quiet --universal --python-version=3.11 --no-header --no-annotate
requirements: $(VENV)/.installed-dev
	$(PIN) --all-extras --group=dev --output-file=requirements-dev.txt
	$(PIN) --constraint=requirements-dev.txt --output-file=requirements.txt
