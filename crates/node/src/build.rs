//! Makes an image's disk, or a template, from a VM that lasts only as long as the build.

use std::io::BufWriter;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ramet_core::{Context, Error, Name, Result};
use ramet_devices::{Disk, OverlayLifetime};
use ramet_snapshot::Chain;
use ramet_snapshot::stream::Baseline;

use crate::launch::Launched;
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::{NewVm, Product, Teardown};
use crate::state::Lifetime;
use crate::vm::{OVERLAY, Vm};
use crate::{boot, lifecycle, preload};

/// The guest may have gigabytes of an image to write out.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(600);
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub fn build(
    node: &Node,
    new: NewVm,
    product: &Product,
    prepare: &mut dyn FnMut(&Name) -> Result<()>,
) -> Result<()> {
    let name = new.name.clone();
    let Launched { vm, lifeline: _lifeline } = boot::boot(node, new, Lifetime::Throwaway)?;
    let built = unless_disk_fills(&vm.unlock()?, || {
        prepare(&name)?;
        let vm = LockedVm::lock(node, &name)?;
        match product {
            Product::Disk(disk) => publish_disk(&vm, disk),
            Product::Template(template) => preload::save_new_template(vm, template),
        }
    });
    // What is left after a failure here, the next `ls` or `gc` removes.
    _ = lifecycle::discard(node, &name, Teardown::Wait);
    built
}

/// Does `work`, and kills the VM if its disk has to wait for room meanwhile. It has nothing that
/// cannot be built again, and the command that waits for it could not say why it hangs.
fn unless_disk_fills(vm: &Vm, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (working, has_finished) = mpsc::channel::<()>();
    let watch = move || {
        while has_finished.recv_timeout(DISK_CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if vm.disk_is_waiting() {
                vm.vmm().kill()?;
                let why =
                    "the VM that prepares the image cannot write; the host's disk is probably full";
                return Err(Error::failed(why));
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let outcome = work();
        drop(working);
        watcher.join().expect("it does not panic").and(outcome)
    })
}

/// Shuts the VM down, and makes an image's disk of what it leaves.
fn publish_disk(vm: &LockedVm, name: &Name) -> Result<()> {
    if !lifecycle::shut_down(vm, SHUTDOWN_TIMEOUT)? {
        return Err(Error::failed("the VM that unpacked the image did not shut down"));
    }
    let pages = vm.record.spec.disk_pages();
    let overlay = vm.folder.existing(OVERLAY).cannot("open the disk")?;
    let mut disk = Disk::open(Chain::default(), overlay, pages, OverlayLifetime::EndsWithVmm)
        .cannot("open the disk")?;
    let (mut reader, writer) = std::io::pipe().cannot("make a pipe")?;
    std::thread::scope(|scope| {
        // If this fails, the stream is cut short, which the reader reports.
        scope.spawn(move || disk.capture(Baseline::Unchanged, BufWriter::new(writer)));
        let base = Some((&vm.folder, &vm.record.disk));
        let published = vm.node.store.put_disk(name, base, pages, &mut reader);
        drop(reader);
        Ok(published?)
    })
}
