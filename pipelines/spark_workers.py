"""Starts Python workers for this host's Spark executors. Run it on every host of a cluster that has no Docker."""

import argparse
import os
import pwd
import sys
from contextlib import suppress

from pipelines.runners import callers
from pipelines.runners.spark_pool import start_pool
from pipelines.runners.streams import tolerating_closed_output

DEFAULT_PORT = 50000


@tolerating_closed_output()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pipelines.spark_workers", description=__doc__)
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help=f"on loopback (default: {DEFAULT_PORT})")
    parser.add_argument(
        "--spark_user",
        type=_user_id,
        default=os.getuid(),
        help="the account that runs Spark's executors, the only one that is served (default: this one)",
    )
    flags = parser.parse_args()
    if not callers.kernel_names_users():
        parser.error("only Linux says which user is calling. On one machine, use --spark_master_url='local[8]'.")
    try:
        server, address = start_pool(callers.run_by(flags.spark_user), flags.port)
    except RuntimeError:
        parser.error(f"cannot listen on port {flags.port}. Stop the pool that is running, or give another --port.")
    print(f"Ready for jobs with --environment_type=EXTERNAL --environment_config={address}", flush=True)
    with suppress(KeyboardInterrupt):
        server.wait_for_termination()
    return 0


def _user_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise argparse.ArgumentTypeError(f"this host has no user {name}. Give an account's name or number.") from None


if __name__ == "__main__":
    sys.exit(main())
