# One image for Dataflow's workers and for the Flex Template launcher. docs/scale.md has the commands.
ARG LAUNCHER_TAG=latest
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:${LAUNCHER_TAG} AS launcher

# The tag is the apache-beam version in requirements.txt. The image brings Beam's gcp extra, but not aws.
FROM apache/beam_python3.11_sdk:2.79.0
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /opt/microtome
COPY requirements.txt requirements-dev.txt ./
RUN pip install --no-cache-dir --requirement requirements.txt --constraint requirements-dev.txt "apache-beam[aws]==2.79.0"
COPY pyproject.toml README.md ./
COPY imaging_io imaging_io
COPY transforms transforms
COPY pipelines pipelines
RUN pip install --no-cache-dir --no-deps /opt/microtome

# EMBED=true makes the GPU variant. PyTorch's wheels bring CUDA, and Dataflow mounts the driver in /usr/local/nvidia.
ARG EMBED=false
RUN if [ "$EMBED" = true ]; then pip install --no-cache-dir --constraint requirements-dev.txt "/opt/microtome[embed]"; fi
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# Which job the launcher starts: the name of a file in flex/, such as dicom. Workers are the same for all.
ARG PIPELINE=wsi
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/microtome/pipelines/${PIPELINE}.py

# Python looks in a worker's current folder first, where this copy would hide the one that a job ships.
WORKDIR /

# The workers' entry point. The Flex Template service starts the launcher by its own path.
ENTRYPOINT ["/opt/apache/beam/boot"]
