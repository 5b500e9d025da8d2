import hashlib
import io
import os

from e2b import (
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
)
from support import Shared, http, sh


class Files(Shared):
    def test_several_files_with_awkward_names_are_written_at_once(self):
        files = self.sandbox.files
        names = ["many/a b", 'many/é"; x=$(y)', "many/deep/er/empty", "many/back\\slash"]
        data = ["text\n", "é", "", "x"]
        written = files.write_files(
            [{"path": p, "data": d} for p, d in zip(names, data, strict=True)]
        )
        self.assertEqual([one.path for one in written], [f"/home/user/{name}" for name in names])
        self.assertEqual([files.read(name) for name in names], data)
        self.assertEqual(sh(self.sandbox, "stat -c %U many/deep 'many/a b'"), "user\nuser")

    def test_large_files_stream_both_ways_unchanged(self):
        files, data = self.sandbox.files, os.urandom(3 << 20)
        files.write("/tmp/plain", data)
        files.write("/tmp/stream", io.BytesIO(data), gzip=True)
        sums = sh(self.sandbox, "md5sum /tmp/plain /tmp/stream").split()[::2]
        self.assertEqual(sums, [hashlib.md5(data).hexdigest()] * 2)
        self.assertEqual(b"".join(files.read("/tmp/stream", format="stream")), data)

    def test_entries_are_made_described_listed_moved_and_removed(self):
        files = self.sandbox.files
        self.assertTrue(files.make_dir("~/tree/branch"))
        self.assertFalse(files.make_dir("tree/branch"))
        files.write("tree/leaf", "four", user="root", metadata={"colour": "green"}, gzip=False)
        sh(self.sandbox, "ln -s branch tree/link")
        self.assertEqual(
            files.list("tree"), [files.get_info(f"tree/{x}") for x in ("branch", "link")]
        )
        self.assertRaises(FileNotFoundException, files.get_info, "tree/leaf")

        leaf = files.rename("/root/tree/leaf", "tree/branch/new/leaf")
        facts = (leaf.name, leaf.size, leaf.owner, leaf.permissions, leaf.metadata)
        self.assertEqual(facts, ("leaf", 4, "root", "-rw-r--r--", {"colour": "green"}))
        listed = [(one.name, one.type) for one in files.list("tree", depth=3)]
        folder, file, link = FileType.DIR, FileType.FILE, FileType.SYMLINK
        self.assertEqual(
            listed, [("branch", folder), ("new", folder), ("leaf", file), ("link", link)]
        )
        files.remove("tree")
        self.assertFalse(files.exists("tree"))

    def test_failures_raise_the_sdks_own_exceptions(self):
        files = self.sandbox.files
        self.assertRaises(FileNotFoundException, files.read, "/missing")
        self.assertRaises(FileNotFoundException, files.list, "/missing")
        self.assertRaises(FileNotFoundException, files.watch_dir, "/missing")
        self.assertRaises(InvalidArgumentException, files.read, "/etc")
        self.assertRaises(InvalidArgumentException, files.read, "/dev/zero")
        self.assertRaises(InvalidArgumentException, files.write, "/etc", bytes(1 << 20))
        sh(self.sandbox, "mount -t tmpfs -o size=64k small /mnt", user="root")
        self.assertRaises(NotEnoughSpaceException, files.write, "/mnt/big", bytes(1 << 20))

    def test_a_watch_reports_changes_in_folders_made_after_it_began(self):
        files = self.sandbox.files
        files.make_dir("watched")
        watch = files.watch_dir("watched", recursive=True)
        files.make_dir("watched/new")
        self.assertEqual(watch.get_new_events()[0].name, "new")
        sh(self.sandbox, "cd watched/new; echo > a; mv a b; rm b")
        seen = [f"{event.type.value} {event.name}" for event in watch.get_new_events()]
        self.assertEqual(
            seen, ["create new/a", "write new/a", "rename new/a", "create new/b", "remove new/b"]
        )
        watch.stop()

    def test_a_signed_url_does_one_thing_to_one_file(self):
        up, down = self.sandbox.upload_url("signed"), self.sandbox.download_url("signed")
        http.post(up, files={"file": ("elsewhere", b"by url")}).raise_for_status()
        self.assertEqual(http.get(down).text, "by url")
        expired = self.sandbox.download_url("signed", use_signature_expiration=-5)
        for url in [up, expired, down.replace("path=signed", "path=/state")]:
            self.assertEqual(http.get(url).status_code, 401)
