"""Each step is run against a server whose template `moving` is removed and replaced meanwhile."""

import sys

from e2b import Sandbox
from support import rewind

step = sys.argv[1]
if step == "create":
    sandbox = Sandbox.create("moving", timeout=900)
    assert sandbox.files.read("/state") == "warm\n"
    print(sandbox.sandbox_id)
elif step == "rewind":
    sandbox = Sandbox.connect(sys.argv[2])
    sandbox.files.write("/state", "dirty")
    assert rewind(sandbox)
    assert sandbox.files.read("/state") == "warm\n"
elif step == "kill":
    assert Sandbox.kill(sys.argv[2])
