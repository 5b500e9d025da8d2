//! Gives a template, in its guest's page cache, the parts of its image that its clones keep reading.
//!
//! Later clones then share those pages with the snapshot, and need not read them into private
//! memory. A clone passes on only the numbers of disk pages. What they hold is read from the image,
//! by a guest in which no user's command has run.

use std::time::Duration;

use ramet_core::{Context, Error, Id, Name, Result};
use ramet_protocol::disk_reads;
use ramet_protocol::service::{Exec, Program};
use ramet_store::{DiskReads, Edition, IfTaken, Pages, PreloadLimits, Preloaded, Snapshot};
use ramet_vmm::api::Request;
use ramet_vmm::stopwatch::Stopwatch;

use crate::launch::{Launched, Loading};
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::{RestoreOptions, Teardown};
use crate::restore_plan::{Hints, RestorePlan};
use crate::state::Lifetime;
use crate::vm::Vm;
use crate::vmm::REQUEST_TIMEOUT;
use crate::{capture, guest_command, lifecycle};

/// For the guest's part, which a hostile image could make endless.
const TIMEOUT: Duration = Duration::from_secs(120);

/// If `name` is a template whose clones have missed enough of its image, replaces it with an edition
/// that has preloaded that. Other callers meanwhile take the template as it is.
pub fn if_due(node: &Node, name: &Name) {
    if !DiskReads::are_waiting(&node.store.snapshots, name) {
        return;
    }
    // Whatever is wrong with the template, the caller is about to find.
    let Ok(template) = node.store.snapshot(name) else { return };
    let Ok(folder) = template.folder.reopen() else { return };
    let Some(list) = DiskReads::open(&folder).filter(|list| list.0.try_lock().is_ok()) else {
        return;
    };
    if let Err(error) = preload(node, name, template, &list) {
        // Otherwise every start would wait for the same failure.
        _ = DiskReads::remove(&folder);
        tracing::warn!("clones of this image will go on reading its files themselves: {error}");
    }
}

/// The layers of the snapshot with this id, if it is an earlier edition of `template`.
pub fn earlier_edition(template: &Snapshot, id: Id) -> Option<Pages> {
    Preloaded::read(&template.folder).ok()?.earlier_edition(id)
}

/// Makes a template of a guest that has booted, in place of any that has the name.
pub fn save_new_template(vm: LockedVm, name: &Name) -> Result<()> {
    let read = vm.vmm().ask(&Request::TakeDiskReads, REQUEST_TIMEOUT)?;
    save_template(vm, name, &Preloaded::at_boot(read))
}

fn save_template(vm: LockedVm, name: &Name, preloaded: &Preloaded) -> Result<()> {
    let limits = PreloadLimits::of(&vm.record.spec);
    capture::save_with(vm, name, IfTaken::Replace, |folder| preloaded.store(folder, limits))
}

fn preload(node: &Node, name: &Name, template: Snapshot, list: &DiskReads) -> Result<()> {
    let limits = PreloadLimits::of(&template.manifest.spec);
    let mut preloaded = Preloaded::read(&template.folder).cannot("read what is preloaded")?;
    let reads = DiskReads::read(&template.folder).cannot("read what clones have read")?;
    if !preloaded.add_round(&reads, limits, (template.manifest.id, &template.manifest.pages)) {
        return list.0.set_len(0).cannot("empty the list of what clones have read");
    }
    tracing::debug!("preloading what earlier clones have read");

    let edition = Edition::of(&template.folder);
    let Launched { vm, lifeline: _lifeline } = wake(node, template)?;
    let vm = vm.unlock()?;
    let replace = || {
        read_into_page_cache(&vm, &preloaded)?;
        // It may have been removed with its image, or built again.
        if node.store.snapshots.edition(name) != edition {
            return Ok(());
        }
        save_template(LockedVm::lock(node, &vm.name)?, name, &preloaded)
    };
    let replaced = replace();
    // What is left after a failure here, the next `ls` or `gc` removes.
    _ = lifecycle::discard(node, &vm.name, Teardown::Wait);
    replaced
}

/// Lets the template's own guest go on. It gets no identity and runs no hook, since whatever those
/// made would be in every clone.
fn wake(node: &Node, template: Snapshot) -> Result<Launched<'_>> {
    let plan = RestorePlan::new(node, template, None, RestoreOptions::default())?;
    let record = plan.new_record(node, Lifetime::Throwaway)?;
    let start = plan.start(&record, Hints::Skip)?;
    let vm = LockedVm::create(node, &Name::generate("preload"), record)?;
    plan.link_layers_into(&vm.folder)?;
    let loading = Loading::begin(vm, start, None, Stopwatch::start())?;
    loading.keeping_identity().arm(None)?.resume()?.commit()
}

/// The guest is given the earlier pages too. They have the folders that lead to the new ones.
fn read_into_page_cache(vm: &Vm, preloaded: &Preloaded) -> Result<()> {
    let tool = Exec { argv: vec!["preload".into()], program: Program::Tool, ..Default::default() };
    let list = disk_reads::encode(preloaded.pages().iter().cloned());
    let succeeded = guest_command::run(vm, tool, &list, TIMEOUT);
    match succeeded.cannot("preload the image's files")? {
        true => Ok(()),
        false => Err(Error::failed("the guest could not preload the image's files")),
    }
}
