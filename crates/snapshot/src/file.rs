//! Reads and writes at an offset, as each kind of host does them.

pub use host::*;

#[cfg(unix)]
mod host {
    pub use std::os::unix::fs::FileExt;

    /// Any file here can have holes.
    pub fn allow_holes(_: &std::fs::File) {}
}

#[cfg(windows)]
#[expect(unsafe_code, reason = "the standard library cannot make a file sparse")]
mod host {
    use std::fs::File;
    use std::io;
    use std::os::windows::fs::FileExt as _;
    use std::os::windows::io::AsRawHandle;
    use std::ptr::{null, null_mut};

    use windows_sys::Win32::System::IO::DeviceIoControl;
    use windows_sys::Win32::System::Ioctl::FSCTL_SET_SPARSE;

    /// The two methods of Unix's trait of this name. They move the file's cursor, which nothing uses.
    pub trait FileExt {
        fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
        fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    }

    impl FileExt for File {
        fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
            io::Read::read_exact(&mut At { file: self, offset }, buffer)
        }

        fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
            io::Write::write_all(&mut At { file: self, offset }, bytes)
        }
    }

    /// A file as a stream with an offset of its own, so that threads can share the file.
    struct At<'a> {
        file: &'a File,
        offset: u64,
    }

    impl io::Read for At<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.file.seek_read(buffer, self.offset).inspect(|count| self.offset += *count as u64)
        }
    }

    impl io::Write for At<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.file.seek_write(bytes, self.offset).inspect(|count| self.offset += *count as u64)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// A file system that refuses stores zeros in place of holes, which only costs room.
    pub fn allow_holes(file: &File) {
        let handle = file.as_raw_handle();
        let mut returned = 0;
        // SAFETY: the file is open, and this request has no buffers.
        unsafe {
            DeviceIoControl(
                handle,
                FSCTL_SET_SPARSE,
                null(),
                0,
                null_mut(),
                0,
                &mut returned,
                null_mut(),
            )
        };
    }
}
