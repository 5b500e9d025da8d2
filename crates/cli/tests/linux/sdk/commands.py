from e2b import (
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    TimeoutException,
)
from support import Shared, eventually, sh


class Commands(Shared):
    def test_output_and_status_come_back_apart(self):
        with self.assertRaises(CommandExitException) as caught:
            self.sandbox.commands.run("echo out é; echo err >&2; exit 3")
        result = caught.exception
        self.assertEqual((result.stdout, result.stderr, result.exit_code), ("out é\n", "err\n", 3))

    def test_long_output_arrives_whole(self):
        self.assertEqual(sh(self.sandbox, "head -c 3000000 /dev/zero"), "\0" * 3000000)

    def test_the_user_folder_and_environment_can_be_chosen(self):
        script = 'echo "$(id -un) $PWD $A"; cat'
        self.assertEqual(sh(self.sandbox, script), "user /home/user")
        chosen = sh(self.sandbox, script, user="root", cwd="/tmp", envs={"A": "$(b) 'c'"})
        self.assertEqual(chosen, "root /tmp $(b) 'c'")
        for wrong, cause in [({"user": "ann"}, "no user"), ({"cwd": "/no"}, "cannot enter")]:
            with self.assertRaisesRegex(InvalidArgumentException, cause):
                sh(self.sandbox, "true", **wrong)

    def test_output_streams_while_input_is_still_open(self):
        command = self.sandbox.commands.run("cat", background=True, stdin=True)
        command.send_stdin("one\n")
        events = iter(command)
        self.assertEqual(next(events)[0], "one\n")
        self.sandbox.commands.stream_input(command.pid, ["two\n", b"three\n"])
        command.close_stdin()
        self.assertEqual(command.wait().stdout, "one\ntwo\nthree\n")

    def test_a_command_outlasts_its_client_and_any_number_can_follow_it(self):
        commands = self.sandbox.commands
        first = commands.run("head -n 1", background=True, stdin=True, envs={"A": "1"})
        first.disconnect()
        (listed,) = [one for one in commands.list() if one.pid == first.pid]
        self.assertEqual((listed.args[-1], listed.envs), ("head -n 1", {"A": "1"}))
        followers = [commands.connect(first.pid) for _ in range(2)]
        commands.send_stdin(first.pid, "hello\n")
        self.assertEqual([one.wait().stdout for one in followers], ["hello\n"] * 2)
        self.assertRaises(NotFoundException, commands.connect, first.pid)

    def test_kill_ends_a_command_once(self):
        command = self.sandbox.commands.run("sleep 1000", background=True)
        self.assertRaisesRegex(InvalidArgumentException, "is closed", command.send_stdin, "x")
        self.assertTrue(command.kill())
        self.assertRaises(CommandExitException, command.wait)
        self.assertFalse(command.kill())

    def test_a_time_out_raises_and_kills(self):
        self.assertRaises(TimeoutException, sh, self.sandbox, "sleep 999", timeout=1)
        eventually(lambda: all("sleep 999" not in one.args for one in self.sandbox.commands.list()))

    def test_a_terminal_has_a_size_that_can_change(self):
        pty, shown = self.sandbox.pty, []
        terminal = pty.create(PtySize(rows=10, cols=50))
        pty.resize(terminal.pid, PtySize(rows=33, cols=111))
        pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=shown.append)
        self.assertIn(b"33 111", b"".join(shown))

    def test_an_image_with_no_bash_gets_sh(self):
        sandbox = self.create()
        sandbox.files.remove("/bin/bash")
        self.assertEqual(sh(sandbox, "echo $0"), "/bin/sh")
