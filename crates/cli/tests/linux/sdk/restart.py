"""`before` leaves sandboxes with a server that is then killed. `after` finds them in the next,
which grants no network."""

import json
import sys

from e2b import Sandbox, SandboxState
from support import sh

if sys.argv[1] == "before":
    made = {
        name: Sandbox.create("warm", timeout=900) for name in ["kept", "paused", "lost", "short"]
    }
    kept = made["kept"]
    state = {name: sandbox.sandbox_id for name, sandbox in made.items()}
    state["pid"] = kept.commands.run("head -n 1", background=True, stdin=True, timeout=0).pid
    state["end"], state["token"] = str(kept.get_info().end_at), kept._envd_access_token
    state["snapshot"] = kept.create_snapshot().snapshot_id
    made["paused"].pause()
    made["short"].set_timeout(3)
    print(json.dumps(state))
else:
    state = json.loads(sys.argv[2])
    states = {info.sandbox_id: info.state for info in Sandbox.list().next_items()}
    states.pop(state["short"], None)
    assert states == {state["kept"]: SandboxState.RUNNING, state["paused"]: SandboxState.PAUSED}
    assert str(Sandbox.get_info(state["kept"]).end_at) == state["end"]
    for name in ["kept", "paused"]:
        assert Sandbox.get_info(state[name]).allow_internet_access is False
    (fork,) = Sandbox.connect(state["kept"]).fork()
    fork.kill()
    with Sandbox.connect(state["kept"]) as kept, Sandbox.connect(state["paused"]) as paused:
        assert kept._envd_access_token == state["token"]
        command = kept.commands.connect(state["pid"])
        command.send_stdin("still here\n")
        assert command.wait().stdout == "still here\n"
        assert sh(paused, "cat /state") == "warm"
    assert Sandbox.delete_snapshot(state["snapshot"])
