//! Recovery, on a machine that has no KVM, no cgroups, and only VMMs that die at once.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ramet_cgroup::Entry;
use ramet_core::{Error, ErrorKind, Name, Result};
use ramet_hypervisor::CpuModel;
use ramet_hypervisor::kvm::HostCpu;
use ramet_memory::Layout;
use ramet_net::Port;
use ramet_store::{BootFiles, GuestKind, Spec};
use tempfile::TempDir;

use crate::group::Group;
use crate::locked::LockedVm;
use crate::record::Record;
use crate::state::Lifetime;
use crate::vm::{RECORD, Vm, folder_path};
use crate::*;

#[derive(Debug)]
struct CrashingRuntime;

impl Runtime for CrashingRuntime {
    fn start_vmm(&self, _: Entry, mut log: File) -> Result<VmmStart> {
        writeln!(log, "thread 'main' panicked at device.rs").unwrap();
        let (lifeline, mut vmm_end) = UnixStream::pair().unwrap();
        // It takes its orders, and ends without an answer.
        vmm_end.shutdown(std::net::Shutdown::Write).unwrap();
        std::thread::spawn(move || std::io::copy(&mut vmm_end, &mut std::io::sink()));
        Ok(VmmStart::Started(lifeline))
    }

    fn start_helper(
        &self,
        _: &Name,
        _: HelperPlan,
        _: Option<File>,
        _: &dyn Fn() -> Result<HelperLinks>,
    ) -> Result<Vec<Port>> {
        Err(Error::failed("no guest gets this far"))
    }

    fn start_cleanup(&self, cleanup: Cleanup) -> Result<()> {
        cleanup.run()
    }

    fn open_kvm(&self) -> Result<File> {
        Ok(File::open("/dev/null").unwrap())
    }

    fn query_kvm(&self) -> Result<KvmFacts> {
        Ok(KvmFacts { cpu: HostCpu::featureless(), two_level_paging: true })
    }
}

struct Fixture {
    node: Node,
    name: Name,
    spec: Spec,
    _home: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let settings = Settings { cgroup: Some(home.path().join("none")), ..Default::default() };
        let node = Node::new(home.path().into(), settings, Arc::new(CrashingRuntime));
        let kernel = Name::internal("file", "kernel");
        node.put_boot_file(&kernel, 0, &mut std::io::empty()).unwrap();
        let boot = BootFiles { kernel, initrd: None, cmdline: String::new(), stock: false };
        let spec = Spec {
            vcpus: 1,
            cpu_model: CpuModel::Host,
            layout: Layout::plain(64 << 20),
            boot,
            guest: GuestKind::Bare,
        };
        Self { node, name: "vm".parse().unwrap(), spec, _home: home }
    }

    /// Leaves the VM as a command would that was killed with its record like this.
    fn leave(&self, change: impl FnOnce(&mut Record)) {
        let platform = self.node.kvm().unwrap().cpu.platform(CpuModel::Host);
        let mut record = Record::new(self.spec.clone(), platform, Lifetime::Lasting);
        change(&mut record);
        let vm = LockedVm::create(&self.node, &self.name, record).unwrap();
        vm.folder.unlock();
        std::mem::forget(vm);
    }

    fn state(&self) -> Option<State> {
        self.node.list().unwrap().first().map(|vm| vm.state)
    }
}

#[test]
fn a_boot_whose_vmm_crashes_shows_the_panic_and_leaves_no_vm() {
    let Fixture { node, name, spec, _home } = Fixture::new();
    let new = NewVm { name: name.clone(), spec, disk: None, grants: Grants::default() };
    let error = node.boot(new).unwrap_err();
    assert!(error.to_string().contains("panicked at device.rs"), "{error}");
    assert_eq!(Vm::peek(&node.home, &name).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_start_whose_vmm_crashes_leaves_the_vm_stopped_with_the_reason() {
    let fixture = Fixture::new();
    fixture.leave(|record| record.state = State::Stopped);
    let start = Operation::Start { stock: None, grants: Grants::default() };
    fixture.node.change(&fixture.name, start).unwrap_err();
    let vm = fixture.node.inspect(&fixture.name).unwrap();
    assert_eq!(vm.state, State::Stopped);
    assert!(vm.reason.unwrap().starts_with("its VMM crashed"));
}

#[test]
fn only_a_vm_that_was_never_finished_or_was_being_removed_is_removed_by_recovery() {
    for (left_in, recovered) in [
        (State::Creating, None),
        (State::Removing, None),
        (State::Running, Some(State::Stopped)),
        (State::Paused, Some(State::Stopped)),
        (State::Starting, Some(State::Stopped)),
        (State::Hibernating, Some(State::Stopped)),
        (State::Restoring, Some(State::Quarantined)),
    ] {
        let fixture = Fixture::new();
        fixture.leave(|record| record.state = left_in);
        assert_eq!(fixture.state(), recovered, "{left_in}");
    }
}

#[test]
fn a_clone_is_removed_if_its_group_is_abandoned_and_not_before() {
    for is_committed in [false, true] {
        let fixture = Fixture::new();
        let group = Group::begin(&fixture.node.store.temporary).unwrap();
        fixture.leave(|record| {
            record.state = State::Stopped;
            record.group = Some(group.id);
        });
        assert_eq!(fixture.state(), Some(State::Stopped));
        if is_committed {
            group.remove_marker().unwrap();
        }
        drop(group);
        assert_eq!(fixture.state().is_some(), is_committed);
    }
}

#[test]
fn no_flipped_bit_in_a_record_changes_its_vm_or_has_it_removed() {
    let fixture = Fixture::new();
    fixture.leave(|record| record.state = State::Stopped);
    let path = folder_path(&fixture.node.home, &fixture.name).join(RECORD);
    let file = File::options().read(true).write(true).open(path).unwrap();
    let second_slot = 8 << 20;
    let slot_length = file.metadata().unwrap().len() - second_slot;
    let flip = |offset| {
        use std::os::unix::fs::FileExt;
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ (1 << (offset % 8))], offset).unwrap();
    };
    for offset in (0..slot_length).flat_map(|offset| [offset, second_slot + offset]) {
        flip(offset);
        assert_eq!(fixture.state(), Some(State::Stopped), "at {offset}");
        flip(offset);
    }
}
