//! The least that any VMM must do to restore `probe`: map its memory, load its registers, run.
//!
//! There is no interrupt controller and no device. A read of COM1 blocks until there is input, so
//! the guest never halts and never needs an interrupt.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2, kvm_regs, kvm_segment, kvm_sregs,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use memmap2::{MmapMut, MmapOptions};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSegment};
use ramet_probe::Command;

const COM1: u16 = 0x3f8;

type State = (Vec<kvm_cpuid_entry2>, kvm_regs, kvm_sregs);

struct Machine {
    vcpu: VcpuFd,
    // Declared last, so that it is unmapped after the VM is gone.
    memory: MmapMut,
}

impl Machine {
    fn new(kvm: &Kvm, mut memory: MmapMut, cpuid: &[kvm_cpuid_entry2]) -> Result<Self> {
        let vm = kvm.create_vm()?;
        let region = kvm_userspace_memory_region {
            memory_size: memory.len() as u64,
            userspace_addr: memory.as_mut_ptr() as u64,
            ..Default::default()
        };
        // SAFETY: the mapping outlives the vCPU, which is the VM's last handle.
        unsafe { vm.set_user_memory_region(region) }?;
        let vcpu = vm.create_vcpu(0)?;
        vcpu.set_cpuid2(&CpuId::from_entries(cpuid)?)?;
        Ok(Self { vcpu, memory })
    }

    /// Runs until the guest reads past the end of `input`. That read is left undone, so the
    /// registers still point at it.
    fn run(&mut self, mut input: impl Read, mut output: impl Write) -> Result<()> {
        loop {
            match self.vcpu.run()? {
                VcpuExit::IoIn(COM1, byte) => {
                    if input.read(byte)? == 0 {
                        return Ok(());
                    }
                }
                VcpuExit::IoOut(COM1, byte) => output.write_all(byte)?,
                VcpuExit::MmioRead(_, bytes) => bytes.fill(0),
                VcpuExit::IoOut(..) | VcpuExit::MmioWrite(..) => {}
                exit => bail!("unexpected exit: {exit:?}"),
            }
        }
    }
}

/// Boots the guest, gives it one command, and saves it in the folder `snapshot`.
pub fn capture(snapshot: &Path, memory_size: usize, command: Command) -> Result<()> {
    let mut memory = MmapMut::map_anon(memory_size)?;
    let elf = ElfFile64::<LittleEndian>::parse(ramet_probe::IMAGE)?;
    for segment in elf.segments() {
        let bytes = segment.data()?;
        memory[usize::try_from(segment.address())?..][..bytes.len()].copy_from_slice(bytes);
    }

    let kvm = Kvm::new().context("cannot open /dev/kvm")?;
    let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?.as_slice().to_vec();
    let mut machine = Machine::new(&kvm, memory, &cpuid)?;
    let mut sregs = machine.vcpu.get_sregs()?;
    let flat = kvm_segment { limit: !0, present: 1, s: 1, db: 1, g: 1, ..Default::default() };
    sregs.cs = kvm_segment { type_: 0xb, ..flat };
    sregs.ds = kvm_segment { type_: 0x3, ..flat };
    (sregs.ss, sregs.cr0) = (sregs.ds, 1);
    machine.vcpu.set_sregs(&sregs)?;
    // Any zeroed page does for the start info: one vCPU, and no memory map.
    let regs = kvm_regs { rip: elf.entry(), rbx: 0x1000, rflags: 2, ..Default::default() };
    machine.vcpu.set_regs(&regs)?;

    let mut output = Vec::new();
    machine.run(format!("{command}\n").as_bytes(), &mut output)?;
    ensure!(output.ends_with(b"ok\n"), "the guest said {:?}", String::from_utf8_lossy(&output));

    let state: State = (cpuid, machine.vcpu.get_regs()?, machine.vcpu.get_sregs()?);
    fs::write(snapshot.join("state"), postcard::to_stdvec(&state)?)?;
    Ok(fs::write(snapshot.join("memory"), &machine.memory)?)
}

/// Restores a captured guest with its COM1 on stdin and stdout.
pub fn restore(snapshot: &Path) -> Result<()> {
    let (cpuid, regs, sregs): State = postcard::from_bytes(&fs::read(snapshot.join("state"))?)?;
    let file = File::open(snapshot.join("memory"))?;
    // SAFETY: nothing writes the file after `capture`.
    let memory = unsafe { MmapOptions::new().no_reserve_swap().map_copy(&file) }?;
    let mut machine = Machine::new(&Kvm::new()?, memory, &cpuid)?;
    machine.vcpu.set_sregs(&sregs)?;
    machine.vcpu.set_regs(&regs)?;
    machine.run(io::stdin().lock(), io::stdout().lock())
}
