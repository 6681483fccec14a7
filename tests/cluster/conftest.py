"""These tests are slow, start servers or need PyPI. They run only under run.sh, which prepares for each kind."""

import os

_KIND = os.environ.get("MICROTOME_CLUSTER_TESTS")

collect_ignore = ["test_clean_worker.py"] if _KIND == "isolated" else []
collect_ignore_glob = [] if _KIND else ["test_*.py"]
