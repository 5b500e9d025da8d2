//! `hold-kvm`: keeps one idle VM open in the emulated host, so that its kernel does not patch its own
//! code as other VMs come and go.

use std::fs::File;
use std::io;

use kvm_ioctls::Kvm;

use crate::support::Context;

pub fn run() -> io::Result<()> {
    let kvm = Kvm::new().cannot("open /dev/kvm")?;
    let vm = kvm.create_vm().cannot("create a VM")?;
    vm.create_irq_chip().cannot("create an interrupt controller")?;
    let _vcpu = vm.create_vcpu(0).cannot("create a vCPU")?;
    File::create("/run/ramet/kvm-held")?;
    loop {
        std::thread::park();
    }
}
