"""A stand-in for the Dataflow service, on loopback, to which Beam's real DataflowRunner submits."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.object_stores import object_store, serving


class _Jobs(BaseHTTPRequestHandler):
    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.submitted.append((self.path.partition("?")[0], job))
        reply = json.dumps({"id": "job-1", "name": job["name"], "currentState": "JOB_STATE_PENDING"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@contextmanager
def fake_dataflow():
    """Yields the flags that lead to it, the bucket's URL, and the list of (path, job) that it receives."""
    with object_store("gs") as store, serving(HTTPServer(("127.0.0.1", 0), _Jobs)) as service:
        service.submitted = []
        flags = ["--runner=DataflowRunner", "--project=my-project", "--region=my-region1", "--no_auth"]
        flags += [f"--dataflow_endpoint=http://localhost:{service.server_port}"]
        flags += [f"--temp_location={store.root}/temp", f"--staging_location={store.root}/staging"]
        flags += ["--experiments=disable_logging_submission_environment"]  # which only runs `pip freeze`
        yield flags, store.root, service.submitted
