"""A standalone Spark cluster whose workers are hosts of their own: network namespaces, joined by a bridge."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.commands import ROOT, kill_tree, wait_for

MASTER = "192.0.2.1"
MASTER_URL = f"spark://{MASTER}:7077"
_AUTHENTICATED = ["-Dspark.authenticate=true", "-Dspark.authenticate.secret=a-test-secret"]


@dataclass
class Host:
    spark_worker: psutil.Process
    work: Path
    file_mode: int  # each host's Python workers have their own umask, so a shard shows who wrote it

    def wrote(self, dataset):
        return [shard for shard in Path(dataset).glob("*/*.tfrecord") if shard.stat().st_mode & 0o777 == self.file_mode]

    def log(self):
        return "".join(path.read_text() for path in self.work.glob("*/*/stderr"))

    def executor(self):
        alive = (child for child in self.spark_worker.children() if child.status() != psutil.STATUS_ZOMBIE)
        (found,) = (child for child in alive if "ExecutorBackend" in " ".join(child.cmdline()))
        return found


def secret_flag(folder):
    """As docs/scale.md gives a cluster's secret to a job."""
    (file := folder / "spark-secret").write_text("\n".join(_AUTHENTICATED))
    return f"--job_server_jvm_property=@{file}"


@contextmanager
def spark_cluster(folder):
    spark_class = Path(os.environ["SPARK_HOME"], "bin", "spark-class")
    environment = os.environ | {"SPARK_LOCAL_DIRS": str(folder), "PYTHONPATH": str(ROOT)}
    environment["SPARK_DAEMON_JAVA_OPTS"] = " ".join(_AUTHENTICATED)

    with ExitStack() as stack:

        def start(name, address, *command, **how):
            log = stack.enter_context(open(folder / f"{name}.log", "w"))
            own = environment | {"SPARK_LOCAL_IP": address}
            process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=own, cwd=folder, **how)
            stack.callback(kill_tree, process)
            return process

        _shell(f"ip link add hub type bridge; ip address add {MASTER}/24 dev hub; ip link set hub up")
        stack.callback(_shell, "ip link delete hub")
        start("master", MASTER, "bash", spark_class, "org.apache.spark.deploy.master.Master", "--host", MASTER)
        hosts = []
        for number, umask in enumerate((0o022, 0o027), start=2):
            address = f"192.0.2.{number}"
            pool = [sys.executable, "-m", "pipelines.spark_workers"]
            pid = start(f"pool{number}", address, "unshare", "--net", *pool, umask=umask).pid
            _join_network(pid, address)
            worker = ["bash", spark_class, "org.apache.spark.deploy.worker.Worker", "--host", address, MASTER_URL]
            worker += ["--cores", "1", "--memory", "1g", "--work-dir", folder / f"work{number}"]
            hosts.append(Host(start(f"worker{number}", address, *_inside(pid), *worker), worker[-1], 0o666 & ~umask))
        wait_for(lambda: _live_workers() == len(hosts), seconds=120)
        yield hosts


def _inside(pid):
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def _shell(commands, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", commands], check=True)


def _join_network(pid, address):
    wait_for(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    _shell(f"ip link add to{pid} type veth peer name uplink netns {pid}; ip link set to{pid} master hub up")
    _shell(f"ip link set lo up; ip address add {address}/24 dev uplink; ip link set uplink up", _inside(pid))


def _live_workers():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError, ValueError), direct.open(f"http://{MASTER}:8080/json/", timeout=5) as status:
        return json.load(status)["aliveworkers"]
