#!/bin/sh
# Usage: run.sh PYTHON [--fetch-only | PYTEST ARGUMENTS]
# Fetches Spark and Beam's job server into build/spark, then runs the tests in this folder. Needs Linux, Java and Maven.
# To test another job server, set SPARK_JOB_SERVER_JAR, and SPARK_HOME to the Spark that it was built for.
set -eu
python=$(command -v "$1")
case $python in /*) ;; *) python=$PWD/$python ;; esac
shift
cd "$(dirname "$0")/../.."
work=$PWD/build/spark
spark_version=3.5.10

install() {
    if "$python" -m pip --version > /dev/null 2>&1; then
        "$python" -m pip install --quiet --disable-pip-version-check "$@"
    else
        uv pip install --quiet --python "$python" "$@"
    fi
}

if [ -z "${SPARK_JOB_SERVER_JAR:-}" ]; then
    SPARK_HOME=$work/$spark_version/pyspark
    SPARK_JOB_SERVER_JAR=$work/$spark_version/job-server.jar
    [ -d "$SPARK_HOME" ] || install --no-deps --target "$work/$spark_version" "pyspark==$spark_version"
    if [ ! -f "$SPARK_JOB_SERVER_JAR" ] || [ -n "$(find pipelines/spark_jar.py -newer "$SPARK_JOB_SERVER_JAR")" ]; then
        "$python" -m pipelines.spark_jar "$SPARK_HOME" "$work/$spark_version"
    fi
fi
[ "${1:-}" != --fetch-only ] || exit 0
export SPARK_JOB_SERVER_JAR SPARK_HOME="${SPARK_HOME:?must name the Spark that SPARK_JOB_SERVER_JAR was built for}"
export JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC" # these JVMs live too briefly to gain from more

# This one installs the shipped package from PyPI, so it runs beside the others, outside their namespace.
online=
if [ $# -eq 0 ]; then
    MICROTOME_CLUSTER_TESTS=online "$python" -m pytest -q tests/cluster/test_clean_worker.py &
    online=$!
fi

# A cluster listens beyond loopback, so it gets a network of its own. No process outlives the namespace.
# The shell stays as its first process, to reap orphans.
status=0
unshare --map-root-user --net --uts --pid --fork --kill-child --mount-proc \
    sh -c 'ip link set lo up && hostname localhost && MICROTOME_CLUSTER_TESTS=isolated "$@"; exit $?' \
    sh "$python" -m pytest tests/cluster "$@" || status=$?
[ -z "$online" ] || wait "$online"
exit $status
