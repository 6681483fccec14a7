#!/bin/sh
# Usage: job_server.sh SPARK_HOME FOLDER
# Assembles FOLDER/job-server.jar, for --spark_job_server_jar, from Beam's Spark runner on Maven Central and the jars
# of the Spark 3.5 in SPARK_HOME. It holds only a manifest that names them, so leave both folders where they are.
set -eu
spark=$(cd "$1" && pwd)
mkdir -p "$2"
folder=$(cd "$2" && pwd)

rm -rf "$folder/beam"
mvn --batch-mode --quiet --file "$(dirname "$0")/pom.xml" dependency:copy-dependencies -DoutputDirectory="$folder/beam"

# Beam's Java file system for gs:// cannot load beside an executor's Guava, and only Python opens files: unregister it.
registrar=META-INF/services/org.apache.beam.sdk.io.FileSystemRegistrar
mkdir -p "$folder/$(dirname $registrar)" && : > "$folder/$registrar"
jar --update --file "$folder"/beam/beam-sdks-java-extensions-google-cloud-platform-core-*.jar -C "$folder" $registrar

# Spark's libraries win over Beam's, except for Guava: Beam's job server cannot load with Spark's old one.
{
    echo "Main-Class: org.apache.beam.runners.spark.SparkJobServerDriver"
    echo "Class-Path: "
    printf '%s\n' "$folder"/beam/guava-*.jar "$spark"/jars/*.jar "$folder"/beam/*.jar |
        sed 's/%/%25/g; s/ /%20/g; s/^/  /'
} > "$folder/manifest.txt"
jar --create --file "$folder/job-server.jar" --manifest "$folder/manifest.txt"
