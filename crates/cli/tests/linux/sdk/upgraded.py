"""`before` leaves a paused sandbox with a released server. `after` takes it up with today's."""

import sys

from e2b import Sandbox
from support import rewind, sh

REPORT = "cat /state /dev/shm/state"

if sys.argv[1] == "before":
    sandbox = Sandbox.create("warm", timeout=900)
    sh(sandbox, "echo paused | tee /state > /dev/shm/state", user="root")
    sandbox.pause()
    print(sandbox.sandbox_id)
else:
    with Sandbox.connect(sys.argv[2]) as sandbox:
        (fork,) = sandbox.fork()
        saved = Sandbox.create(sandbox.create_snapshot().snapshot_id)
        for each in [sandbox, fork, saved]:
            assert sh(each, REPORT) == "paused\npaused"
        rewind(sandbox)
        assert sh(sandbox, REPORT) == "parent\nparent"
