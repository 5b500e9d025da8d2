//! Counts bytes as they are read, for progress bars.

use std::io::{self, Read};

/// A reader that tells a function the size of each read.
pub struct ProgressReader<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(u64)> Read for ProgressReader<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| (self.1)(count as u64))
    }
}
