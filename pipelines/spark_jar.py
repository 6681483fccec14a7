"""Assembles FOLDER/job-server.jar, for --spark_job_server_jar, from Beam's Spark runner and your Spark 3.5's jars.

Maven fetches Beam's half. The jar holds only a manifest that names both halves, so leave both folders where they are.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import quote

from pipelines.runners.executor_jars import list_executor_jars
from pipelines.runners.streams import tolerating_closed_output

_POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>microtome</groupId>
  <artifactId>spark-job-server</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.beam</groupId>
      <artifactId>beam-runners-spark-3</artifactId>
      <version>2.77.0</version>
      <exclusions>
        <exclusion><groupId>org.apache.spark</groupId><artifactId>*</artifactId></exclusion>
      </exclusions>
    </dependency>
  </dependencies>
</project>
"""
_FILE_SYSTEMS = "META-INF/services/org.apache.beam.sdk.io.FileSystemRegistrar"
_MANIFEST_LINE = 70  # the format allows 72 bytes; a line that starts with a space continues the one before


def assemble(spark_jars: list[Path], folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (pom := Path(scratch, "pom.xml")).write_text(_POM)
        maven = ["mvn", "--batch-mode", "--quiet", "--file", str(pom), "dependency:copy-dependencies"]
        subprocess.run([*maven, f"-DoutputDirectory={scratch}/jars"], check=True)
        (beam := folder / "beam").mkdir(exist_ok=True)
        beam_jars = [jar.replace(beam / jar.name) for jar in sorted(Path(scratch, "jars").glob("*.jar"))]
    for jar in beam_jars:
        if jar.name.startswith("beam-sdks-java-extensions-google-cloud-platform-core-"):
            _unregister_file_systems(jar)
    # Spark's libraries win over Beam's, except for Guava: Beam cannot load with Spark's old one.
    class_path = [*(jar for jar in beam_jars if jar.name.startswith("guava-")), *spark_jars, *beam_jars]
    line = f"Class-Path: {' '.join(quote(str(jar)) for jar in class_path)}"
    wrapped = "\n ".join(line[at : at + _MANIFEST_LINE] for at in range(0, len(line), _MANIFEST_LINE))
    main_class = "Main-Class: org.apache.beam.runners.spark.SparkJobServerDriver"
    with zipfile.ZipFile(path := folder / "job-server.jar", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("META-INF/MANIFEST.MF", f"Manifest-Version: 1.0\n{main_class}\n{wrapped}\n")
        list_executor_jars(archive, beam_jars)
    return path


def _unregister_file_systems(jar: Path) -> None:
    """Beam's Java file system for gs:// cannot load beside an executor's Guava, and only Python opens files."""
    with zipfile.ZipFile(jar) as archive:
        kept = {entry: archive.read(entry) for entry in archive.infolist() if entry.filename != _FILE_SYSTEMS}
    with zipfile.ZipFile(jar, "w") as archive:
        for entry, data in kept.items():
            archive.writestr(entry, data)


@tolerating_closed_output()
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pipelines.spark_jar", description=__doc__)
    parser.add_argument("spark_home", type=Path, metavar="SPARK_HOME", help="the cluster's own release of Spark")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where to write")
    flags = parser.parse_args(argv)
    spark_jars = sorted(flags.spark_home.resolve().glob("jars/*.jar"))
    if not any(jar.name.startswith("spark-core_2.12-3.") for jar in spark_jars):
        parser.error(f"{flags.spark_home} has no jars/spark-core_2.12-3.*.jar. Give the folder of a Spark 3.5.")
    if not shutil.which("mvn"):
        parser.error("Maven's mvn is not on the PATH. Install Maven.")
    try:
        flags.folder.mkdir(parents=True, exist_ok=True)
        path = assemble(spark_jars, flags.folder.resolve())
    except subprocess.CalledProcessError:
        parser.exit(1, "error: Maven could not fetch Beam's Spark runner. Its message is above.\n")
    except OSError as error:
        parser.exit(1, f"error: {error}. Give a folder that you can write to.\n")
    print(f"Ready for jobs with --spark_job_server_jar={path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
