"""The same job as pipelines.pca in scikit-learn or PySpark ML: `pca_peers.py TOOL INPUT OUTPUT CORES`.

Prints the explained variance ratios.
"""

import os
import sys


def scikit_learn(source: str, output: str, cores: int) -> list[float]:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    from pyarrow import csv
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    threadpool_limits(cores)
    pa.set_cpu_count(cores)
    table = csv.read_csv(source) if source.endswith(".csv") else pq.read_table(source)
    labels, rows = table["label"], np.array([column.to_numpy() for column in table.drop_columns("label").columns]).T
    del table
    pca = PCA(2, svd_solver="covariance_eigh")
    scores = pca.fit_transform(StandardScaler(copy=False).fit_transform(rows))
    os.makedirs(output)
    pq.write_table(pa.table({"pc1": scores[:, 0], "pc2": scores[:, 1], "label": labels}), f"{output}/scores.parquet")
    return pca.explained_variance_ratio_.tolist()


def pyspark(source: str, output: str, cores: int) -> list[float]:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    from pyspark.ml import Pipeline
    from pyspark.ml.feature import PCA, StandardScaler, VectorAssembler
    from pyspark.sql import SparkSession

    config = {"spark.ui.enabled": "false", "spark.driver.memory": "4g", "spark.driver.host": "127.0.0.1"}
    spark = SparkSession.builder.master(f"local[{cores}]").config(map=config).getOrCreate()
    is_csv = source.endswith(".csv")
    table = spark.read.csv(source, header=True, inferSchema=True) if is_csv else spark.read.parquet(source)
    stages = [
        VectorAssembler(inputCols=[name for name in table.columns if name != "label"], outputCol="features"),
        StandardScaler(inputCol="features", outputCol="scaled", withMean=True, withStd=True),
        PCA(k=2, inputCol="scaled", outputCol="scores"),
    ]
    model = Pipeline(stages=stages).fit(table)
    model.transform(table).select("scores", "label").write.parquet(output)
    ratios = model.stages[-1].explainedVariance.toArray().tolist()
    spark.stop()
    # The JVM's time and memory count as ours only once it has been waited for. It ends with its input.
    java = spark.sparkContext._gateway.proc
    java.stdin.close()
    java.wait()
    return ratios


if __name__ == "__main__":
    tool, source, output, cores = sys.argv[1:]
    first, second = {"scikit-learn": scikit_learn, "pyspark": pyspark}[tool](source, output, int(cores))
    print(f"pc1 {first:.8f}, pc2 {second:.8f}")
