"""What the suites share. `serve.rs` starts the server, and runs each of them."""

import os
import subprocess
import time
import unittest

import httpx
from e2b import Sandbox

URL = os.environ["E2B_API_URL"]
KEY = {"X-API-Key": os.environ["E2B_API_KEY"]}
http = httpx.Client(base_url=URL, timeout=120)
ADDRESS = (http.base_url.host, http.base_url.port)


def eventually(happened):
    """The limit only ends a hang."""
    deadline = time.monotonic() + 120
    while not (outcome := happened()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return outcome


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, **options).stdout.strip()


def ramet(verb, sandbox):
    """Does to its VM what an operator would."""
    return subprocess.check_output([os.environ["RAMET"], verb, f"e2b-{sandbox.sandbox_id}"])


def rewind(sandbox, **body):
    """Returns whether it was done in place."""
    path = f"/sandboxes/{sandbox.sandbox_id}/rewind"
    return http.post(path, json=body, headers=KEY).raise_for_status().json()["inPlace"]


class Case(unittest.TestCase):
    def create(self, template="warm", **options):
        sandbox = Sandbox.create(template, **options)
        self.addCleanup(sandbox.kill)
        return sandbox


class Shared(Case):
    """One sandbox for all of a suite's tests."""

    options = {}

    @classmethod
    def setUpClass(cls):
        cls.sandbox = Sandbox.create("warm", timeout=1200, **cls.options)
        cls.addClassCleanup(cls.sandbox.kill)
