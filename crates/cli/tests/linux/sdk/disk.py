"""`Overrun` is for a server on which one sandbox's `dd` reaches a limit, and `Reserve` comes
next, once less than the server's reserve is free."""

import json

from e2b import RateLimitException, Sandbox, SandboxQuery, SandboxState
from support import Case, eventually, ramet, sh

LEFT_RUNNING = {"test": "disk"}


def inspect(sandbox):
    return json.loads(ramet("inspect", sandbox))


class Overrun(Case):
    def test_the_sandbox_that_overran_is_held_back_and_kept_and_no_other_is_harmed(self):
        lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
        greedy = self.create(lifecycle=lifecycle)
        other = Sandbox.create("warm", timeout=900, metadata=LEFT_RUNNING)
        script = "echo kept > /dev/shm/note; dd if=/dev/zero of=big bs=1M oflag=direct"
        greedy.commands.run(script, background=True, timeout=0, user="root")
        eventually(lambda: inspect(greedy)["waiting"])

        self.assertEqual(sh(other, "head -c 1000000 /dev/urandom > f; sync; wc -c < f"), "1000000")
        self.assertIsNone(inspect(other)["waiting"])
        self.assertEqual(sh(self.create(), "cat /state"), "warm")

        # It cannot shut down while its disk waits, so the pause that its time-out calls for fails.
        greedy.set_timeout(0)
        eventually(lambda: greedy.get_info().state == SandboxState.PAUSED)
        self.assertEqual(inspect(greedy)["state"], "paused")
        greedy.connect(request_timeout=300)
        self.assertEqual(inspect(greedy)["state"], "running")


class Reserve(Case):
    def test_nothing_new_is_made_and_what_exists_works(self):
        (info,) = Sandbox.list(SandboxQuery(metadata=LEFT_RUNNING)).next_items()
        with Sandbox.connect(info.sandbox_id) as sandbox:
            for call in [self.create, sandbox.fork, sandbox.create_snapshot]:
                self.assertRaisesRegex(RateLimitException, "--min-free-disk", call)
            self.assertEqual(sh(sandbox, "echo more > g; sync; wc -c < f"), "1000000")
