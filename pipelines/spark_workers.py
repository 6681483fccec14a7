"""Starts Python workers for this host's Spark executors. Run it on every host of a cluster that has no Docker."""

import argparse
import sys
from contextlib import suppress

from pipelines.runners.spark_pool import start_pool
from pipelines.runners.streams import tolerating_closed_output

DEFAULT_PORT = 50000


@tolerating_closed_output()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pipelines.spark_workers", description=__doc__)
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help=f"on loopback (default: {DEFAULT_PORT})")
    port = parser.parse_args().port
    try:
        server, address = start_pool(port)
    except RuntimeError:
        parser.error(f"cannot listen on port {port}. Stop the pool that is running, or give another --port.")
    print(f"Ready for jobs with --environment_type=EXTERNAL --environment_config={address}", flush=True)
    with suppress(KeyboardInterrupt):
        server.wait_for_termination()
    return 0


if __name__ == "__main__":
    sys.exit(main())
