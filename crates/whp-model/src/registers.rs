//! A processor's state in WHP's terms, kept in KVM's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use windows_sys::Win32::System::Hypervisor::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::kvm::{Apic, Events, General, RunState, Segment, Special, Table, Xcrs, Xsave};
use crate::processor::Core;

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const STARTUP_SUSPEND: u128 = 1;
const HALT_SUSPEND: u128 = 2;
const APIC: i32 = WHvVirtualProcessorStateTypeInterruptControllerState2;
const XSAVE: i32 = WHvVirtualProcessorStateTypeXsaveState;
const APIC_SIZE: usize = 4096;
/// More than a page, as with AMX.
const XSAVE_SIZE: usize = 11_008;

/// What KVM moves as a whole.
struct File {
    general: General,
    special: Special,
    xcrs: Xcrs,
    events: Events,
}

enum Place<'a> {
    Word(&'a mut u64),
    Segment(&'a mut Segment),
    Table(&'a mut Table),
    Interruption(&'a mut Events),
    Blocking(&'a mut Events),
    Activity,
    Msr(u32),
    Inert,
}

impl File {
    fn place(&mut self, name: WHV_REGISTER_NAME) -> Result<Place<'_>> {
        let Self { general: g, special: s, xcrs, events } = self;
        let index = |first: i32| usize::try_from(name - first).unwrap();
        Ok(match name {
            WHvX64RegisterRax..=WHvX64RegisterRflags => {
                // KVM orders the first eight otherwise.
                let at = index(WHvX64RegisterRax);
                Place::Word(&mut g.0[*[0, 2, 3, 1, 6, 7, 4, 5].get(at).unwrap_or(&at)])
            }
            WHvX64RegisterEs => Place::Segment(&mut s.es),
            WHvX64RegisterCs => Place::Segment(&mut s.cs),
            WHvX64RegisterSs => Place::Segment(&mut s.ss),
            WHvX64RegisterDs => Place::Segment(&mut s.ds),
            WHvX64RegisterFs => Place::Segment(&mut s.fs),
            WHvX64RegisterGs => Place::Segment(&mut s.gs),
            WHvX64RegisterLdtr => Place::Segment(&mut s.ldt),
            WHvX64RegisterTr => Place::Segment(&mut s.tr),
            WHvX64RegisterIdtr => Place::Table(&mut s.idt),
            WHvX64RegisterGdtr => Place::Table(&mut s.gdt),
            WHvX64RegisterCr0 => Place::Word(&mut s.cr0),
            WHvX64RegisterCr2 => Place::Word(&mut s.cr2),
            WHvX64RegisterCr3 => Place::Word(&mut s.cr3),
            WHvX64RegisterCr4 => Place::Word(&mut s.cr4),
            WHvX64RegisterCr8 => Place::Word(&mut s.cr8),
            WHvX64RegisterEfer => Place::Word(&mut s.efer),
            WHvX64RegisterApicBase => Place::Word(&mut s.apic_base),
            WHvX64RegisterXCr0 => Place::Word(&mut xcrs.xcr0),
            WHvX64RegisterTsc => Place::Msr(TSC),
            WHvX64RegisterTscDeadline => Place::Msr(TSC_DEADLINE),
            WHvRegisterPendingInterruption => Place::Interruption(events),
            WHvRegisterInterruptState => Place::Blocking(events),
            WHvRegisterInternalActivityState => Place::Activity,
            WHvX64RegisterDr0..=WHvX64RegisterDr7
            | WHvX64RegisterKernelGsBase
            | WHvX64RegisterPat..=WHvX64RegisterSfmask
            | WHvX64RegisterMsrMtrrDefType
            | WHvX64RegisterMsrMtrrPhysBase0..=WHvX64RegisterMsrMtrrPhysBase7
            | WHvX64RegisterMsrMtrrPhysMask0..=WHvX64RegisterMsrMtrrPhysMask7
            | WHvX64RegisterMsrMtrrFix64k00000..=WHvX64RegisterMsrMtrrFix4kF8000
            | WHvX64RegisterTscAux
            | WHvX64RegisterSpecCtrl
            | WHvX64RegisterXss
            | WHvRegisterPendingEvent => Place::Inert,
            _ => bail!("this processor has no register {name:#x}"),
        })
    }
}

/// The fields of a segment's attributes, each with its first bit and its width.
fn attributes(segment: &mut Segment) -> [(&mut u8, u32, u32); 8] {
    let Segment { type_, s, dpl, present, avl, l, db, g, .. } = segment;
    [
        (type_, 0, 4),
        (s, 4, 1),
        (dpl, 5, 2),
        (present, 7, 1),
        (avl, 12, 1),
        (l, 13, 1),
        (db, 14, 1),
        (g, 15, 1),
    ]
}

fn bits<T: TryFrom<u128>>(value: u128, first: u32, width: u32) -> T {
    T::try_from(value >> first & ((1 << width) - 1)).ok().unwrap()
}

impl Core {
    pub fn tsc(&self) -> Result<u64> {
        self.msr(TSC)
    }

    pub fn registers(&self, names: &[WHV_REGISTER_NAME]) -> Result<Vec<u128>> {
        if let Some(held) = &self.held {
            ensure!(names == [WHvX64RegisterRax, WHvX64RegisterRip], "an instruction is half done");
            return Ok(vec![held.rax().into(), 0]);
        }
        // Asking for this takes pending INITs, which change the rest.
        let run_state = self.vcpu.get::<RunState>()?;
        let mut file = self.file()?;
        let read = |name: &WHV_REGISTER_NAME| {
            Ok(match file.place(*name)? {
                Place::Word(word) => (*word).into(),
                Place::Segment(segment) => {
                    let rest = u128::from(segment.selector) << 96
                        | u128::from(segment.limit) << 64
                        | u128::from(segment.base);
                    let fields =
                        attributes(segment).map(|(field, first, _)| u128::from(*field) << first);
                    fields.iter().sum::<u128>() << 112 | rest
                }
                Place::Table(table) => u128::from(table.base) << 64 | u128::from(table.limit) << 48,
                Place::Interruption(events) => {
                    if events.exception_injected != 0 {
                        let code = u128::from(events.error_code) << 32
                            | u128::from(events.has_error_code) << 4;
                        code | u128::from(events.exception_vector) << 16 | 3 << 1 | 1
                    } else {
                        u128::from(events.interrupt_injected)
                            * (u128::from(events.interrupt_vector) << 16 | 1)
                    }
                }
                Place::Blocking(events) => {
                    u128::from(events.interrupt_shadow != 0) | u128::from(events.nmi_masked) << 1
                }
                Place::Activity => match run_state {
                    RunState::RUNNABLE => 0,
                    RunState::HALTED => HALT_SUSPEND,
                    _ => STARTUP_SUSPEND,
                },
                Place::Msr(index) => self.msr(index)?.into(),
                Place::Inert => self.inert.get(name).copied().unwrap_or(0),
            })
        };
        names.iter().map(read).collect()
    }

    pub fn set_registers(&mut self, values: &BTreeMap<WHV_REGISTER_NAME, u128>) -> Result<()> {
        let mut file = self.file()?;
        let mut activity = None;
        let mut msrs = Vec::new();
        for (&name, &value) in values {
            match file.place(name)? {
                Place::Word(word) => *word = value.try_into()?,
                Place::Segment(segment) => {
                    segment.base = bits(value, 0, 64);
                    segment.limit = bits(value, 64, 32);
                    segment.selector = bits(value, 96, 16);
                    for (field, first, width) in attributes(segment) {
                        *field = bits(value, 112 + first, width);
                    }
                    segment.unusable = 1 - segment.present;
                }
                Place::Table(table) => {
                    table.base = bits(value, 64, 64);
                    table.limit = bits(value, 48, 16);
                }
                Place::Interruption(events) => {
                    let kind = value & 0xf;
                    let vector = bits(value, 16, 8);
                    events.interrupt_injected = (kind == 1).into();
                    events.interrupt_vector = vector;
                    events.exception_injected = (kind == 7).into();
                    events.exception_vector = vector;
                    events.has_error_code = bits(value, 4, 1);
                    events.error_code = bits(value, 32, 32);
                }
                Place::Blocking(events) => {
                    events.interrupt_shadow = bits(value, 0, 1);
                    events.nmi_masked = bits(value, 1, 1);
                }
                Place::Activity => activity = Some(value),
                Place::Msr(index) => msrs.push((index, value.try_into()?)),
                Place::Inert => _ = self.inert.insert(name, value),
            }
        }
        file.special.interrupt_bitmap = [0; 4];
        let rflags = file.general.rflags();
        self.vcpu.set(file.special)?;
        self.vcpu.set(file.general)?;
        self.vcpu.set(file.xcrs)?;
        self.vcpu.set(file.events)?;
        for (index, value) in msrs {
            ensure!(self.vcpu.set_msr(index, value)?, "MSR {index:#x} is refused");
        }
        activity.map_or(Ok(()), |activity| self.set_activity(activity, rflags))
    }

    pub fn state(&self, kind: WHV_VIRTUAL_PROCESSOR_STATE_TYPE) -> Result<Vec<u8>> {
        let (mut state, size) = match kind {
            APIC => (self.vcpu.get::<Apic>()?.as_bytes().to_vec(), APIC_SIZE),
            XSAVE => (self.vcpu.get::<Xsave>()?.as_bytes().to_vec(), XSAVE_SIZE),
            _ => bail!("state {kind:#x} is not modelled"),
        };
        state.resize(size, 0);
        Ok(state)
    }

    pub fn set_state(&self, kind: WHV_VIRTUAL_PROCESSOR_STATE_TYPE, state: &[u8]) -> Result<()> {
        match (kind, state.len()) {
            (APIC, APIC_SIZE) => Ok(self.vcpu.set::<Apic>(prefix(state)?)?),
            (XSAVE, XSAVE_SIZE) => Ok(self.vcpu.set::<Xsave>(prefix(state)?)?),
            _ => bail!("state {kind:#x} does not have {} bytes", state.len()),
        }
    }

    fn set_activity(&self, activity: u128, rflags: u64) -> Result<()> {
        let run_state = match activity {
            0 => RunState::RUNNABLE,
            STARTUP_SUSPEND => RunState::UNINITIALIZED,
            HALT_SUSPEND => {
                // `probe` halts with no interrupt in service, so any request is deliverable.
                let requested = self.state(APIC)?[0x200..0x280].iter().any(|byte| *byte != 0);
                let enabled = rflags & 1 << 9 != 0;
                ensure!(!(requested && enabled), "it would sleep through a restored interrupt");
                RunState::HALTED
            }
            _ => bail!("activity {activity:#x} is not modelled"),
        };
        Ok(self.vcpu.set(run_state)?)
    }

    fn file(&self) -> Result<File> {
        let vcpu = &self.vcpu;
        Ok(File {
            general: vcpu.get()?,
            special: vcpu.get()?,
            xcrs: vcpu.get()?,
            events: vcpu.get()?,
        })
    }

    fn msr(&self, index: u32) -> Result<u64> {
        self.vcpu.msr(index)?.with_context(|| format!("MSR {index:#x} is refused"))
    }
}

fn prefix<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    Ok(T::read_from_prefix(bytes).ok().context("the state is too short")?.0)
}
