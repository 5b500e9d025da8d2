import asyncio
import unittest

from e2b import AsyncSandbox, FileNotFoundException


class Asynchronous(unittest.IsolatedAsyncioTestCase):
    async def create(self):
        return await self.enterAsyncContext(await AsyncSandbox.create("warm"))

    async def test_sandboxes_made_at_once_are_apart(self):
        async def work(number):
            sandbox = await self.create()
            with self.assertRaises(FileNotFoundException):
                await sandbox.files.read("mine")
            await sandbox.files.write("mine", str(number))
            return (await sandbox.commands.run("cat mine")).stdout

        self.assertEqual(await asyncio.gather(*map(work, range(3))), ["0", "1", "2"])

    async def test_output_and_changes_are_pushed_as_they_happen(self):
        sandbox, output, changes = await self.create(), asyncio.Queue(), asyncio.Queue()
        watch = await sandbox.files.watch_dir("/tmp", changes.put_nowait, include_entry=True)
        script = "echo ready; read name; mkdir /tmp/$name"
        command = await sandbox.commands.run(
            script, background=True, stdin=True, on_stdout=output.put_nowait
        )
        self.assertEqual(await asyncio.wait_for(output.get(), 120), "ready\n")
        await command.send_stdin("made\n")
        self.assertEqual((await command.wait()).exit_code, 0)
        self.assertEqual((await asyncio.wait_for(changes.get(), 120)).entry.path, "/tmp/made")
        await watch.stop()
