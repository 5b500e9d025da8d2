//! From a snapshot to new VMs: clones, forks, and the throwaway of a `run`.

use std::io::Write;
use std::os::unix::net::UnixStream;

use ramet_memory::COPY_BUDGET;

use super::Local;
use super::launch::{Armed, Loading, Stopwatch};
use super::source::Source;
use super::store::Snapshot;
use super::vm::Vm;
use crate::error::Context;
use crate::state::Action;
use crate::{Clones, Name, RestoreOptions, Result, VmInfo};

/// Clones that load side by side. Each holds a few descriptors meanwhile.
const BATCH: usize = 16;
/// What an empty socket is sure to take without blocking.
const SOCKET_ROOM: usize = 16 << 10;

/// What a throwaway clone finds on its first stream to the agent.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct FirstRequest {
    pub bytes: Vec<u8>,
    /// Whether the caller will write more.
    pub more: bool,
}

impl FirstRequest {
    fn send(self, mut stream: &UnixStream) -> Result<()> {
        stream.write_all(&self.bytes).cannot("send the command")?;
        if !self.more {
            stream.shutdown(std::net::Shutdown::Write).cannot("end the command's input")?;
        }
        Ok(())
    }
}

impl Local {
    pub fn clone_snapshot(
        &self,
        name: Name,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>> {
        let (watch, names) = (Stopwatch::start(), clones.names(&name)?);
        self.clone_all(&self.source(self.snapshot(&name)?, Some(name), options)?, &names, watch)
    }

    pub fn fork(&self, name: Name, clones: Clones, options: RestoreOptions) -> Result<Vec<VmInfo>> {
        let (mut watch, names) = (Stopwatch::start(), clones.names(&name)?);
        let mut vm = self.lock(&name)?;
        vm.permit(Action::Capture)?;
        // A flattened file that only these clones will use is seldom worth writing.
        let budget = COPY_BUDGET.max(vm.record.spec.layout.pages() / 16 / names.len() as u64);
        let captured = self.capture(&mut vm, budget, false)?;
        captured.become_parent_of(&mut vm)?;
        drop(vm);
        watch.lap("capture");
        let snapshot = Snapshot { lasting: false, ..captured.snapshot()? };
        watch.part("capture.pause", snapshot.manifest.pause_us);
        let parent = snapshot.manifest.parent.clone();
        let source = self.source(snapshot, parent, options)?;
        self.clone_all(&source, &names, watch)
    }

    /// Starts a throwaway clone, with `first` already on its first stream. Returns that stream,
    /// and the socket that the VM ends with.
    pub fn run(
        &self,
        name: Name,
        options: RestoreOptions,
        first: FirstRequest,
    ) -> Result<(VmInfo, UnixStream, UnixStream)> {
        let watch = Stopwatch::start();
        let source = self.source(self.snapshot(&name)?, Some(name), options)?;
        let loading = self.load_clone(&source, &Name::generate("run"), true, watch)?;

        let (stream, theirs) = UnixStream::pair().cannot("make a socket")?;
        let mut first = Some(first).filter(|_| source.snapshot.manifest.spec.linux.is_some());
        first
            .take_if(|first| first.bytes.len() <= SOCKET_ROOM)
            .map_or(Ok(()), |first| first.send(&stream))?;
        let (vm, lifeline) = loading.arm(Some(theirs))?.resume()?.commit()?;
        first.map_or(Ok(()), |first| first.send(&stream))?;
        Ok((vm.info()?, stream, lifeline))
    }

    /// Makes all of the clones, or none.
    fn clone_all(&self, source: &Source, names: &[Name], watch: Stopwatch) -> Result<Vec<VmInfo>> {
        let mut made = Vec::new();
        let mut first_watch = Some(watch);
        let outcome = names.chunks(BATCH).try_for_each(|batch| {
            let mut watch = || first_watch.take().unwrap_or_else(Stopwatch::start);
            let loading = batch.iter().map(|name| self.load_clone(source, name, false, watch()));
            let loading = loading.collect::<Result<Vec<_>>>()?;
            let resumed = loading.into_iter().map(|vm| vm.arm(None).and_then(Armed::resume));
            for resumed in resumed.collect::<Result<Vec<_>>>()? {
                let (vm, _) = resumed.commit()?;
                made.push(vm.info()?);
                vm.sync_if_lasting([])?;
            }
            Ok(())
        });
        outcome
            .inspect_err(|_| made.iter().for_each(|vm| _ = self.remove(vm.name.clone(), true)))?;
        Ok(made)
    }

    fn load_clone(
        &self,
        source: &Source,
        name: &Name,
        throwaway: bool,
        mut watch: Stopwatch,
    ) -> Result<Loading> {
        let manifest = &source.snapshot.manifest;
        let (spec, grants) = (manifest.spec.clone(), source.options.grants.clone());
        let mut record = self.new_record(spec, manifest.platform.clone(), grants, throwaway)?;
        source.stamp(&mut record);
        let start = source.start(&record, source.snapshot.lasting)?;
        watch.lap("open");
        let vm = Vm::reserve(&self.config.home, name, record)?;
        let loading = self.load(vm, start, Some(&source.snapshot.folder), watch)?;
        source.link_into(loading.vm())?;
        Ok(loading)
    }
}
