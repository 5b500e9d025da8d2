//! Makes an image's disk, or a template, from a VM that lasts only as long as the build.

use std::io::BufWriter;
use std::time::Duration;

use ramet_core::{Context, Error, Name, Result};
use ramet_devices::Disk;
use ramet_snapshot::Chain;
use ramet_store::IfTaken;

use crate::launch::Launched;
use crate::locked::LockedVm;
use crate::node::Node;
use crate::options::{NewVm, Product, Teardown};
use crate::state::Lifetime;
use crate::vm::OVERLAY;
use crate::{boot, capture, lifecycle};

/// The guest may have gigabytes of an image to write out.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(600);

pub fn build(
    node: &Node,
    new: NewVm,
    product: &Product,
    prepare: &mut dyn FnMut(&Name) -> Result<()>,
) -> Result<()> {
    let name = new.name.clone();
    let Launched { vm, lifeline: _lifeline } = boot::boot(node, new, Lifetime::Throwaway)?;
    drop(vm);
    let built = prepare(&name).and_then(|()| {
        let vm = LockedVm::lock(node, &name)?;
        match product {
            Product::Disk(disk) => publish_disk(&vm, disk),
            Product::Template(template) => capture::save(vm, template, IfTaken::Replace),
        }
    });
    // What is left after a failure here, the next `ls` or `gc` removes.
    _ = lifecycle::discard(node, &name, Teardown::Wait);
    built
}

/// Shuts the VM down, and makes an image's disk of what it leaves.
fn publish_disk(vm: &LockedVm, name: &Name) -> Result<()> {
    if !lifecycle::shut_down(vm, SHUTDOWN_TIMEOUT)? {
        return Err(Error::failed("the VM that unpacked the image did not shut down"));
    }
    let pages = vm.record.spec.disk_pages();
    let overlay = vm.folder.existing(OVERLAY).cannot("open the disk")?;
    let mut disk = Disk::open(Chain::default(), overlay, pages, false).cannot("open the disk")?;
    let (mut reader, writer) = std::io::pipe().cannot("make a pipe")?;
    std::thread::scope(|scope| {
        // If this fails, the stream is cut short, which the reader reports.
        scope.spawn(move || disk.capture(false, BufWriter::new(writer)));
        let base = Some((&vm.folder, &vm.record.disk));
        let published = vm.node.store.put_disk(name, base, pages, &mut reader);
        drop(reader);
        Ok(published?)
    })
}
