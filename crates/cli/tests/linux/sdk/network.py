"""Against a server that allows one port of the host's loopback, where the test listens."""

import os

from e2b import SandboxException
from support import Case, sh

PORT = os.environ["PORT"]
# The guest's gateway stands for the host's loopback.
DIAL = f"nc 10.0.2.2 {PORT} 2>&1 || true"


class Network(Case):
    def test_the_operators_rules_are_the_default_and_last_through_a_pause_and_a_fork(self):
        sandbox = self.create()
        self.assertEqual(sh(sandbox, DIAL), "hello")
        sandbox.pause()
        (fork,) = sandbox.connect().fork()
        self.addCleanup(fork.kill)
        self.assertEqual([sh(sandbox, DIAL), sh(fork, DIAL)], ["hello"] * 2)

    def test_a_client_can_narrow_them_and_never_widen_them(self):
        self.assertIn("unreachable", sh(self.create(allow_internet_access=False), DIAL))
        only = {"deny_out": ["0.0.0.0/0"], "allow_out": [f"127.0.0.1:{PORT}"]}
        self.assertEqual(sh(self.create(network=only), DIAL), "hello")
        with self.assertRaisesRegex(SandboxException, "--allow"):
            self.create(network={"allow_out": ["127.0.0.1"]})
