//! The part of KVM's API that the model uses.
//!
//! The usual crates do not build for Windows, where a C `long` has another size. A request's number
//! holds the size of its struct, so KVM refuses a struct here that has the wrong one.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use linux_raw_sys::errno::EPERM;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::linux::{Errno, Fd, Result, SharedMapping};

const CAP_SPLIT_IRQCHIP: u32 = 121;
const CAP_EXIT_ON_EMULATION_FAILURE: u32 = 204;
const MAX_CPUID_LEAVES: u32 = 256;

/// Which way a request's struct goes.
#[derive(Clone, Copy)]
enum Direction {
    None,
    In,
    Out,
    Both,
}

const fn request(direction: Direction, number: usize, size: usize) -> usize {
    (direction as usize) << 30 | size << 16 | 0xae << 8 | number
}

/// A request whose argument is a number.
fn command(fd: &Fd, number: usize, argument: usize) -> Result<usize> {
    // SAFETY: such a request touches none of our memory.
    unsafe { fd.ioctl(request(Direction::None, number, 0), argument) }
}

/// A request whose argument is a struct that holds no address.
fn exchange<T: FromBytes>(fd: &Fd, request: usize, value: &mut T) -> Result<usize> {
    // SAFETY: KVM stays inside the struct, and any bytes make a valid one.
    unsafe { fd.ioctl(request, std::ptr::from_mut(value).expose_provenance()) }
}

fn send<T: FromBytes>(fd: &Fd, number: usize, mut value: T) -> Result<usize> {
    exchange(fd, request(Direction::In, number, size_of::<T>()), &mut value)
}

/// A struct that ends in an array. Only its first 8 bytes count as its size.
#[derive(Clone, FromBytes)]
#[repr(C)]
struct List<T> {
    count: u32,
    padding: u32,
    entries: T,
}

#[derive(Clone, FromBytes)]
#[repr(C)]
struct CpuidLeaf {
    function: u32,
    index_and_flags: [u32; 2],
    eax_ebx_ecx_edx: [u32; 4],
    padding: [u32; 3],
}

type Cpuid = List<[CpuidLeaf; MAX_CPUID_LEAVES as usize]>;

pub struct Vm {
    fd: Fd,
    cpuid: Cpuid,
}

impl Vm {
    /// A VM with local APICs, and no IOAPIC.
    pub fn new(has_deadline_timer: bool) -> Result<Self> {
        let kvm = Fd::open(c"/dev/kvm")?;
        let mut cpuid = Cpuid { count: MAX_CPUID_LEAVES, ..Cpuid::new_zeroed() };
        exchange(&kvm, request(Direction::Both, 0x05, 8), &mut cpuid)?;
        for leaf in cpuid.entries.iter_mut().filter(|leaf| leaf.function == 1) {
            let ecx = &mut leaf.eax_ebx_ecx_edx[2];
            *ecx = *ecx & !(1 << 24) | u32::from(has_deadline_timer) << 24;
        }
        let fd = Fd(command(&kvm, 0x01, 0)?);
        let tss_address = 0xfffb_d000;
        command(&fd, 0x47, tss_address)?;
        for (capability, argument) in [(CAP_SPLIT_IRQCHIP, 24), (CAP_EXIT_ON_EMULATION_FAILURE, 1)]
        {
            let mut enable = [0_u64; 13];
            enable[..2].copy_from_slice(&[capability.into(), argument]);
            send(&fd, 0xa3, enable)?;
        }
        Ok(Self { fd, cpuid })
    }

    pub fn create_vcpu(&self, index: u32) -> Result<Vcpu> {
        let fd = Fd(command(&self.fd, 0x41, index as usize)?);
        exchange(&fd, request(Direction::In, 0x90, 8), &mut self.cpuid.clone())?;
        // The second page has the data of port accesses.
        Ok(Vcpu { run: Arc::new(RunPages(fd.map(2)?)), fd })
    }

    /// A size of zero removes the slot.
    ///
    /// # Safety
    /// The memory at `host` must stay until then, and the guest may change it at any time.
    pub unsafe fn set_slot(&self, slot: Slot) -> Result<()> {
        send(&self.fd, 0x46, slot).map(drop)
    }

    pub fn signal_msi(&self, address: u32, data: u32) -> Result<()> {
        match send(&self.fd, 0xa5, [address, 0, data, 0, 0, 0, 0, 0]) {
            // No APIC has that destination.
            Err(Errno(EPERM)) => Ok(()),
            result => result.map(drop),
        }
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Slot {
    pub index: u32,
    pub flags: u32,
    pub address: u64,
    pub size: u64,
    pub host: u64,
}

pub const SLOT_READ_ONLY: u32 = 2;

pub struct Vcpu {
    fd: Fd,
    pub run: Arc<RunPages>,
}

/// KVM's `struct kvm_run`.
pub struct RunPages(SharedMapping);

impl RunPages {
    /// While it is not zero, a run ends the last instruction and starts no other.
    pub fn immediate_exit(&self) -> &AtomicU8 {
        // SAFETY: the byte lives as long as `self`, and is only used through this.
        unsafe { AtomicU8::from_ptr(self.0.at(1)) }
    }

    fn read<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: `at` checks the bounds, and KVM writes only during a run.
        unsafe { self.0.at::<T>(offset).read() }
    }
}

pub enum Exit {
    /// The instruction waits, with its `size` bytes of data at `data`.
    Access {
        target: Target,
        write: bool,
        size: usize,
        data: *mut u8,
    },
    Shutdown,
    EmulationFailure,
    Other(u32),
}

#[derive(Clone, Copy)]
pub enum Target {
    Port(u16),
    Memory(u64),
}

impl Vcpu {
    pub fn run(&mut self) -> Result<Exit> {
        command(&self.fd, 0x80, 0)?;
        let run = &self.run;
        Ok(match run.read::<u32>(8) {
            2 => Exit::Access {
                target: Target::Port(run.read(34)),
                write: run.read::<u8>(32) == 1,
                size: run.read::<u8>(33).into(),
                data: run.0.at(run.read(40)),
            },
            6 => Exit::Access {
                target: Target::Memory(run.read(32)),
                write: run.read::<u8>(52) == 1,
                size: run.read::<u32>(48) as usize,
                data: run.0.at(40),
            },
            8 => Exit::Shutdown,
            17 => Exit::EmulationFailure,
            other => Exit::Other(other),
        })
    }

    pub fn get<T: VcpuState>(&self) -> Result<T> {
        let mut state = T::new_zeroed();
        exchange(&self.fd, request(Direction::Out, T::GET, size_of::<T>()), &mut state)?;
        Ok(state)
    }

    pub fn set<T: VcpuState>(&self, state: T) -> Result<()> {
        send(&self.fd, T::GET + 1, state).map(drop)
    }

    /// None if KVM refuses it.
    pub fn msr(&self, index: u32) -> Result<Option<u64>> {
        let mut list = List { count: 1, padding: 0, entries: [index.into(), 0_u64] };
        let done = exchange(&self.fd, request(Direction::Both, 0x88, 8), &mut list)?;
        Ok((done == 1).then_some(list.entries[1]))
    }

    /// Returns whether KVM took it.
    pub fn set_msr(&self, index: u32, value: u64) -> Result<bool> {
        let mut list = List { count: 1, padding: 0, entries: [index.into(), value] };
        Ok(exchange(&self.fd, request(Direction::In, 0x89, 8), &mut list)? == 1)
    }

    /// The guest-physical address that the vCPU's page tables give for a virtual one.
    pub fn translate(&self, address: u64) -> Result<Option<u64>> {
        let mut translation = [address, 0, 0];
        exchange(&self.fd, request(Direction::Both, 0x85, 24), &mut translation)?;
        let [_, physical, valid] = translation;
        Ok((valid & 0xff != 0).then_some(physical))
    }
}

/// What KVM reads and writes as a whole.
pub trait VcpuState: FromBytes {
    /// The number of the request that reads it. The next one writes it.
    const GET: usize;
}

macro_rules! vcpu_state {
    ($($type:ty = $get:literal),*) => {
        $(impl VcpuState for $type {
            const GET: usize = $get;
        })*
    };
}

vcpu_state!(General = 0x81, Special = 0x83, Apic = 0x8e, RunState = 0x98);
vcpu_state!(Events = 0x9f, Xsave = 0xa4, Xcrs = 0xa6);

/// RAX, RBX, RCX, RDX, RSI, RDI, RSP, RBP, R8 to R15, RIP and RFLAGS.
#[derive(FromBytes)]
#[repr(C)]
pub struct General(pub [u64; 18]);

impl General {
    pub fn rip(&self) -> u64 {
        self.0[16]
    }

    pub fn rflags(&self) -> u64 {
        self.0[17]
    }
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Special {
    pub cs: Segment,
    pub ds: Segment,
    pub es: Segment,
    pub fs: Segment,
    pub gs: Segment,
    pub ss: Segment,
    pub tr: Segment,
    pub ldt: Segment,
    pub gdt: Table,
    pub idt: Table,
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub cr8: u64,
    pub efer: u64,
    pub apic_base: u64,
    pub interrupt_bitmap: [u64; 4],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Segment {
    pub base: u64,
    pub limit: u32,
    pub selector: u16,
    pub type_: u8,
    pub present: u8,
    pub dpl: u8,
    pub db: u8,
    pub s: u8,
    pub l: u8,
    pub g: u8,
    pub avl: u8,
    pub unusable: u8,
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Table {
    pub base: u64,
    pub limit: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Apic([u8; 1024]);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Xsave([u8; 4096]);

#[derive(FromBytes, PartialEq, Eq)]
#[repr(C)]
pub struct RunState(u32);

impl RunState {
    pub const RUNNABLE: Self = Self(0);
    pub const UNINITIALIZED: Self = Self(1);
    pub const HALTED: Self = Self(3);
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Events {
    pub exception_injected: u8,
    pub exception_vector: u8,
    pub has_error_code: u8,
    exception_pending: u8,
    pub error_code: u32,
    pub interrupt_injected: u8,
    pub interrupt_vector: u8,
    interrupt_is_soft: u8,
    pub interrupt_shadow: u8,
    nmi_injected_and_pending: [u8; 2],
    pub nmi_masked: u8,
    rest: [u8; 49],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Xcrs {
    header: [u64; 2],
    pub xcr0: u64,
    rest: [u64; 46],
}
