//! A VM's way out, and the ports that lead in.
//!
//! Each is a process of its own on the caller's machine, even when the VM is in the emulated host.
//! They start once the guest runs, so they delay no guest, and they end with its VMM.

mod helper;
pub mod ports;
pub mod relay;
pub mod stack;

pub use ports::Port;

use crate::{Name, Policy, Ramet, Result, VmInfo};

impl Ramet {
    /// Replaces what a hibernated or stopped VM may reach once it runs again.
    pub fn set_network(&self, vm: &Name, policy: Option<Policy>) -> Result<()> {
        self.host().set_network(vm.clone(), policy)
    }

    /// Starts what a VM was granted and does not have yet.
    pub(crate) fn wire_up(&self, mut vm: VmInfo) -> Result<VmInfo> {
        if let Some(policy) = &vm.network {
            self.start_stack(&vm, policy)?;
        }
        if !vm.requested_ports.is_empty() && vm.ports.is_empty() {
            vm.ports = self.publish(&vm.name, &vm.requested_ports)?;
        }
        Ok(vm)
    }

    /// For a VM that existed before, which is worth more than its ports.
    pub(crate) fn wire_up_again(&self, vm: VmInfo) -> Result<VmInfo> {
        let name = vm.name.clone();
        self.wire_up(vm).map_err(|error| error.with(format_args!("; {name} is running without it")))
    }

    /// For VMs that were just made: all get what they were granted, or all are removed.
    pub(crate) fn wire_up_new(&self, vms: Vec<VmInfo>) -> Result<Vec<VmInfo>> {
        let wired: Result<_> = vms.iter().map(|vm| self.wire_up(vm.clone())).collect();
        wired.inspect_err(|_| vms.iter().for_each(|vm| _ = self.remove(&vm.name, true)))
    }
}
