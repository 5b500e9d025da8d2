"""Against a server that allows two ports of the host's loopback, where the test listens. Both say
hello, and the second never hangs up."""

import os

from e2b import SandboxException
from support import Case, eventually, sh

PORT, HOLD_PORT = os.environ["PORT"], os.environ["HOLD_PORT"]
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

    def test_rules_change_under_a_running_command_and_last_through_forks_and_boots(self):
        sandbox = self.create(allow_internet_access=False)
        pid = sandbox.commands.run("head -n 1", background=True, stdin=True, timeout=0).pid
        before = sandbox.get_info()
        sandbox.update_network({})
        self.assertEqual(sh(sandbox, DIAL), "hello")
        hold = f"sleep 1000 | (nc 10.0.2.2 {HOLD_PORT} > heard; touch cut)"
        sandbox.commands.run(hold, background=True, timeout=0)
        eventually(lambda: sh(sandbox, "cat heard || true") == "hello")

        sandbox.update_network({"deny_out": ["127.0.0.0/8"]})
        eventually(lambda: sandbox.files.exists("cut"))
        (fork,) = sandbox.fork()
        self.addCleanup(fork.kill)
        for one in [sandbox, fork]:
            self.assertIn("refused", sh(one, DIAL))
        with self.assertRaisesRegex(SandboxException, "--allow"):
            sandbox.update_network({"allow_out": ["127.0.0.1"]})
        after = sandbox.get_info()
        self.assertEqual(
            (after.network["deny_out"], after.end_at), (["127.0.0.0/8"], before.end_at)
        )
        command = sandbox.commands.connect(pid)
        command.send_stdin("alive\n")
        self.assertEqual(command.wait().stdout, "alive\n")

        fork.pause(mode="filesystem")
        fork.update_network({"allow_internet_access": False})
        self.assertIn("unreachable", sh(fork.connect(request_timeout=300), DIAL))
