from datetime import datetime, timedelta

from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)
from support import KEY, Case, eventually, http, ramet, rewind, sh


def ids(**filters):
    pages = Sandbox.list(SandboxQuery(**filters), limit=1, order="asc")
    found = []
    while pages.has_next:
        (info,) = pages.next_items() or [None]
        found += [info.sandbox_id] if info else []
    return found


class Sandboxes(Case):
    def test_create_needs_no_arguments_and_kill_ends_everything(self):
        sandbox = self.create(None)
        self.assertEqual(sh(sandbox, "echo hi"), "hi")
        self.assertTrue(sandbox.is_running())
        command = sandbox.commands.run("sleep 1000", background=True)
        self.assertTrue(sandbox.kill())
        self.assertFalse(sandbox.kill())
        self.assertFalse(sandbox.is_running())
        self.assertRaises(SandboxNotRunningException, command.wait)
        self.assertRaises(SandboxNotRunningException, sandbox.commands.run, "true")
        self.assertRaises(SandboxNotFoundException, sandbox.get_info)
        self.assertRaises(SandboxNotFoundException, Sandbox.connect, sandbox.sandbox_id)

    def test_info_lists_and_metrics_describe_what_was_created(self):
        odd = {"a b&c": "100%=é+"}
        first = self.create(metadata=odd, envs={"WHO": "it's $me"}, timeout=500, memory_mb=384)
        body = {"templateID": "warm", "metadata": {**odd, "old": "path"}}
        headers = {**KEY, "Idempotency-Key": "once"}
        made = [http.post("/sandboxes", json=body, headers=headers).json() for _ in range(2)]
        second = Sandbox.connect(made[0]["sandboxID"])
        self.addCleanup(second.kill)
        self.assertEqual(made[1]["sandboxID"], second.sandbox_id)
        self.assertEqual(sh(first, 'cat /state; echo "$WHO"'), "warm\nit's $me")

        info = first.get_info()
        self.assertEqual((info.metadata, info.cpu_count, info.memory_mb), (odd, 2, 384))
        self.assertAlmostEqual((info.end_at - info.started_at).total_seconds(), 500, delta=1)
        first.connect(timeout=1)
        self.assertEqual(first.get_info().end_at, info.end_at)
        first.set_timeout(5000)
        self.assertGreater(first.get_info().end_at, info.end_at + timedelta(seconds=4000))

        self.assertEqual(ids(metadata=odd), [first.sandbox_id, second.sandbox_id])
        self.assertEqual(ids(metadata={"old": "path"}, template="warm"), [second.sandbox_id])
        self.assertEqual(ids(metadata=odd, state=[SandboxState.PAUSED]), [])
        self.assertEqual(ids(started_after=second.get_info().started_at), [second.sandbox_id])

        detail = http.get(f"/sandboxes/{first.sandbox_id}", headers=KEY).json()
        usage = first.get_metrics()[-1]
        self.assertTrue(0 < usage.mem_used < 256 << 20 < usage.mem_total < 384 << 20)
        self.assertTrue(0 < usage.disk_used < usage.disk_total < detail["diskSizeMB"] << 20)
        self.assertEqual(http.get("/healthz").status_code, 200)
        metrics = http.get("/metrics", headers=KEY).text
        self.assertRegex(
            metrics, r'ramet_clone_seconds_count\{operation="create",phase="open"\} \d'
        )
        self.assertIn("ramet_sandboxes_running 2\n", metrics)

    def test_a_sandbox_is_sampled_unasked_while_a_command_is_followed(self):
        sandbox = self.create()
        command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
        # A window that has closed takes no sample of its own.
        past = eventually(lambda: sandbox.get_metrics(end=datetime.now() - timedelta(seconds=2)))
        command.kill()
        sandbox.pause()
        self.assertEqual(sandbox.get_metrics()[0], past[0])

    def test_a_time_out_kills_or_pauses_and_traffic_can_resume(self):
        killed = self.create(timeout=0)
        lifecycle = {"on_timeout": "pause", "auto_resume": True}
        paused = self.create(timeout=0, lifecycle=lifecycle)
        eventually(lambda: not killed.is_running())
        eventually(lambda: paused.get_info().state == SandboxState.PAUSED)
        self.assertEqual(sh(paused, "cat /state"), "warm")
        paused.pause()
        paused.set_paused_retention(0)
        eventually(lambda: paused.sandbox_id not in ids())

    def test_a_sandbox_has_the_state_of_its_vm_whoever_changed_that(self):
        sandbox = self.create(lifecycle={"on_timeout": "pause"})
        for verb, state in [
            ("hibernate", SandboxState.PAUSED),
            ("resume", SandboxState.RUNNING),
            ("stop", SandboxState.PAUSED),
        ]:
            ramet(verb, sandbox)
            self.assertIn(sandbox.sandbox_id, ids(state=[state]))
            self.assertEqual(sandbox.get_info().state, state)

    def test_a_command_lives_through_a_pause_and_into_forks(self):
        parent = self.create(envs={"A": "1"})
        script = 'kept=memory; read line; echo "$kept $line"'
        pid = parent.commands.run(script, background=True, stdin=True, timeout=0).pid
        self.assertTrue(parent.pause())
        self.assertFalse(parent.pause())
        self.assertFalse(parent.is_running())
        self.assertRaises(SandboxNotRunningException, parent.files.read, "/state")
        parent.connect()

        family = [parent, *parent.fork(count=2)]
        for fork in family[1:]:
            self.addCleanup(fork.kill)
        for number, sandbox in enumerate(family):
            command = sandbox.commands.connect(pid)
            command.send_stdin(f"{number}\n")
            self.assertEqual(command.wait().stdout, f"memory {number}\n")
            self.assertEqual(sh(sandbox, "mkdir once; echo $A"), "1")

    def test_a_pause_of_the_disk_alone_boots_afresh(self):
        sandbox = self.create()
        sandbox.commands.run("sleep 1000", background=True, timeout=0)
        sandbox.files.write("kept", "on disk")
        sandbox.pause(mode="filesystem")
        sandbox.connect(request_timeout=300)
        self.assertEqual((sandbox.files.read("kept"), sandbox.commands.list()), ("on disk", []))

    def test_a_snapshot_is_a_template_and_a_place_to_rewind_to(self):
        sandbox = self.create(envs={"A": "1"})
        sandbox.files.write("note", "saved")
        snapshot = sandbox.create_snapshot("mine")
        self.assertEqual(sandbox.list_snapshots().next_items(), [snapshot])
        copy = self.create("mine")
        self.assertEqual(sh(copy, "cat note; echo $A; echo changed > note"), "saved1")

        self.assertTrue(rewind(copy))
        self.assertEqual(copy.files.read("note"), "saved")
        self.assertFalse(rewind(copy, templateID="warm"))
        self.assertFalse(copy.files.exists("note"))

        self.assertTrue(Sandbox.delete_snapshot(snapshot.snapshot_id))
        self.assertFalse(Sandbox.delete_snapshot(snapshot.snapshot_id))
        self.assertRaisesRegex(SandboxException, "no template", Sandbox.create, "mine")

        # With no body, each goes to what it was created from, even if that has been deleted.
        rewind(copy)
        self.assertEqual(copy.files.read("note"), "saved")
        checkpoint = sandbox.create_snapshot().snapshot_id
        self.addCleanup(Sandbox.delete_snapshot, checkpoint)
        rewind(sandbox, templateID=checkpoint)
        self.assertTrue(sandbox.files.exists("note"))
        rewind(sandbox)
        self.assertEqual(sh(sandbox, "ls; echo $A"), "1")
