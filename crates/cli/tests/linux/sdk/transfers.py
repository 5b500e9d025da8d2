"""Uploads replace a file whole or not at all. The server allows uploads of 1 MiB."""

import socket

from e2b import NotEnoughSpaceException, Sandbox, SandboxException
from support import ADDRESS, Case, eventually, sh


class Transfers(Case):
    @classmethod
    def setUpClass(cls):
        cls.sandbox = Sandbox.create("builtin", timeout=1200)
        cls.addClassCleanup(cls.sandbox.kill)

    def root(self, script):
        return sh(self.sandbox, script, user="root")

    def uploads_under_way(self):
        return int(self.root("ls -l /proc/[0-9]*/fd 2>/dev/null | grep -c ' /cut/' || true"))

    def test_an_interrupted_upload_leaves_the_old_file(self):
        self.root("mkdir /cut; echo old > /cut/f")
        for path in ["/cut/f", "/cut/new"]:
            with socket.create_connection(ADDRESS) as client:
                head = (
                    f"POST /files?path={path} HTTP/1.1\r\nHost: localhost\r\n"
                    f"E2b-Sandbox-Id: {self.sandbox.sandbox_id}\r\n"
                    f"X-Access-Token: {self.sandbox._envd_access_token}\r\n"
                    "Content-Length: 900000\r\n\r\n"
                )
                client.sendall(head.encode() + bytes(400_000))
                eventually(self.uploads_under_way)
            eventually(lambda: not self.uploads_under_way())
        self.assertEqual(self.root("ls -A /cut; cat /cut/f"), "f\nold")

    def test_a_refused_upload_leaves_the_old_file(self):
        files = self.sandbox.files
        self.root("mount -t tmpfs -o size=64k small /mnt; echo old > /mnt/f; echo old > /tmp/f")
        self.assertRaises(NotEnoughSpaceException, files.write, "/mnt/f", bytes(500_000))
        with self.assertRaisesRegex(SandboxException, "max-upload"):
            files.write("/tmp/f", bytes(2 << 20), gzip=True)
        self.assertEqual(self.root("ls -A /mnt; cat /mnt/f /tmp/f"), "f\nold\nold")

    def test_an_upload_keeps_what_writing_in_place_would(self):
        self.root(
            "mkdir /kept; cd /kept; echo old | tee mode twin > target; ln twin other;"
            "chown 12:34 mode; chmod 2751 mode; ln -s target link; ln -s made dangling"
        )
        names = ["/kept/mode", "/kept/twin", "/kept/link", "/kept/dangling", "/etc/hosts"]
        self.sandbox.files.write_files([{"path": name, "data": "n\n"} for name in names])
        self.sandbox.files.write("/proc/sys/vm/swappiness", "17")
        said = self.root(
            "cd /kept; stat -c '%u:%g %a' mode; readlink link;"
            "cat mode other target made /etc/hosts /proc/sys/vm/swappiness"
        )
        self.assertEqual(said.split("\n"), ["12:34 2751", "target", *"nnnnn", "17"])

    def test_a_watch_sees_an_upload_as_a_write_to_its_own_name(self):
        files = self.sandbox.files
        files.make_dir("watched")
        watch = files.watch_dir("watched")
        for expected in [{"create f", "write f"}, {"write f"}]:
            files.write("watched/f", "text")
            seen = {f"{event.type.value} {event.name}" for event in watch.get_new_events()}
            self.assertEqual(seen, expected)
        watch.stop()

    def test_a_download_does_not_go_by_the_stated_size(self):
        for path in ["/proc/version", "/sys/devices/system/cpu/online"]:
            self.assertEqual(self.sandbox.files.read(path).strip(), self.root(f"cat {path}"))
