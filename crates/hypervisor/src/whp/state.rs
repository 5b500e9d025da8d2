//! The stored form of a WHP VM's CPUs.

use ramet_snapshot::Section;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use windows_sys::Win32::System::Hypervisor::*;

use super::cpu_model::{self, CpuModel, Flag};
use super::partition::{Partition, Value};
use crate::{Error, Result};

const APIC: i32 = WHvVirtualProcessorStateTypeInterruptControllerState2;
const XSAVE: i32 = WHvVirtualProcessorStateTypeXsaveState;
const HALT_SUSPEND: Value = 1 << 1;
const INTERRUPTS_ENABLED: Value = 1 << 9;

/// A register that comes with a feature, and what errors call it.
type Optional = (Flag, WHV_REGISTER_NAME, &'static str);

const EARLY_OPTIONAL: [Optional; 7] = [
    (cpu_model::RDTSCP, WHvX64RegisterTscAux, "TscAux"),
    (cpu_model::IBRS, WHvX64RegisterSpecCtrl, "SpecCtrl"),
    (cpu_model::TSX_CONTROL, WHvX64RegisterTsxCtrl, "TsxCtrl"),
    (cpu_model::MPX, WHvX64RegisterBndcfgs, "Bndcfgs"),
    (cpu_model::XSAVE_SUPERVISOR, WHvX64RegisterXss, "Xss"),
    (cpu_model::XFD, WHvX64RegisterXfd, "Xfd"),
    (cpu_model::XFD, WHvX64RegisterXfdErr, "XfdErr"),
];
const LATE_OPTIONAL: [Optional; 1] =
    [(cpu_model::TSC_DEADLINE, WHvX64RegisterTscDeadline, "TscDeadline")];

#[derive(Serialize, Deserialize)]
pub struct Saved {
    vcpus: Vec<VcpuState>,
    tsc: Value,
}

impl Section for Saved {
    const KIND: &'static str = "whp-cpus";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct VcpuState {
    /// The values of [`early_registers`].
    early: Vec<Value>,
    xsave: ByteBuf,
    apic: ByteBuf,
    /// The values of [`late_registers`].
    late: Vec<Value>,
}

/// Loaded first: XCR0 says what the XSAVE area may hold, and the APIC's base sets its mode.
fn early_registers(model: &CpuModel) -> Vec<WHV_REGISTER_NAME> {
    let always = [
        // General, segment, table, control and debug registers.
        WHvX64RegisterRax..=WHvX64RegisterXCr0,
        // With the APIC's base, PAT and the system call MSRs.
        WHvX64RegisterEfer..=WHvX64RegisterSfmask,
        WHvX64RegisterMsrMtrrDefType..=WHvX64RegisterMsrMtrrDefType,
        WHvX64RegisterMsrMtrrPhysBase0..=WHvX64RegisterMsrMtrrPhysBase7,
        WHvX64RegisterMsrMtrrPhysMask0..=WHvX64RegisterMsrMtrrPhysMask7,
        WHvX64RegisterMsrMtrrFix64k00000..=WHvX64RegisterMsrMtrrFix4kF8000,
    ];
    always.into_iter().flatten().chain(present(&EARLY_OPTIONAL, model)).collect()
}

/// Loaded after the APIC: a deadline is dropped unless the timer is in deadline mode.
fn late_registers(model: &CpuModel) -> Vec<WHV_REGISTER_NAME> {
    let events = [
        WHvRegisterPendingInterruption,
        WHvRegisterInterruptState,
        WHvRegisterPendingEvent,
        WHvRegisterInternalActivityState,
    ];
    present(&LATE_OPTIONAL, model).chain(events).collect()
}

fn present(registers: &[Optional], model: &CpuModel) -> impl Iterator<Item = WHV_REGISTER_NAME> {
    registers.iter().filter(|(flag, ..)| model.has(*flag)).map(|(_, name, _)| *name)
}

/// The features of `model` whose registers WHP does not give out. A guest must not see them,
/// because it could not be saved.
pub fn unsavable_features(partition: &Partition, model: &CpuModel) -> Result<Vec<Flag>> {
    let optional = [&EARLY_OPTIONAL[..], &LATE_OPTIONAL].concat();
    let names: Vec<_> = present(&optional, model).collect();
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let Err(error) = partition.registers(0, &names) else { return Ok(Vec::new()) };
    let refused = refused_among(partition, &names);
    if refused.is_empty() {
        return Err(error);
    }
    let features = optional.into_iter().filter(|(_, name, _)| refused.contains(name));
    Ok(features.map(|(flag, ..)| flag).collect())
}

/// WHP refuses a whole call for one register, and does not say which.
fn refused_among(partition: &Partition, names: &[WHV_REGISTER_NAME]) -> Vec<WHV_REGISTER_NAME> {
    names.iter().copied().filter(|name| partition.registers(0, &[*name]).is_err()).collect()
}

/// Adds to the error of a save or a load the registers that caused it, if some did.
fn name_registers(error: Error, partition: &Partition, model: &CpuModel) -> Error {
    let names = [early_registers(model), late_registers(model)].concat();
    let refused = refused_among(partition, &names);
    match error {
        Error::Call { action, error } if (1..names.len()).contains(&refused.len()) => {
            let labels: Vec<_> = refused.into_iter().map(label).collect();
            let text = format!("{error}; this host lacks the register {}", labels.join(", "));
            Error::Call { action, error: std::io::Error::other(text) }
        }
        other => other,
    }
}

fn label(register: WHV_REGISTER_NAME) -> String {
    let optional = EARLY_OPTIONAL.iter().chain(&LATE_OPTIONAL).find(|entry| entry.1 == register);
    optional.map_or_else(|| format!("{register:#x}"), |(.., label)| label.to_string())
}

impl Saved {
    pub fn take(partition: &Partition, count: u32, model: &CpuModel) -> Result<Self> {
        // With time stopped, no timer fires between one read and the next.
        partition.suspend_time()?;
        let early = early_registers(model);
        let late = late_registers(model);
        let vcpus = (0..count).map(|vp| {
            Ok(VcpuState {
                early: partition.registers(vp, &early)?,
                xsave: partition.state(vp, XSAVE)?.into(),
                late: partition.registers(vp, &late)?,
                apic: partition.state(vp, APIC)?.into(),
            })
        });
        let vcpus = vcpus.collect::<Result<_>>();
        let vcpus = vcpus.map_err(|error| name_registers(error, partition, model))?;
        Ok(Self { vcpus, tsc: partition.registers(0, &[WHvX64RegisterTsc])?[0] })
    }

    pub fn load(&self, partition: &Partition, count: u32, model: &CpuModel) -> Result<()> {
        let early = early_registers(model);
        let late = late_registers(model);
        if self.vcpus.len() != count as usize {
            return Err(Error::State(format!("it has {} vCPUs, not {count}", self.vcpus.len())));
        }
        let fits =
            |state: &VcpuState| state.early.len() == early.len() && state.late.len() == late.len();
        if !self.vcpus.iter().all(fits) {
            return Err(Error::State("its registers do not match its CPU model".into()));
        }
        // With time stopped, one value gives all vCPUs one offset.
        partition.suspend_time()?;
        let load = |(vp, state): (u32, &VcpuState)| {
            let registers = early.iter().copied().zip(state.early.iter().copied());
            let flags = registers.clone().find(|(name, _)| *name == WHvX64RegisterRflags);
            let enabled = flags.is_some_and(|(_, flags)| flags & INTERRUPTS_ENABLED != 0);
            // WHP wakes a halted vCPU when an interrupt arrives, and not when one is restored.
            let wake = if enabled && has_deliverable(&state.apic) { HALT_SUSPEND } else { 0 };
            let awake = |(&name, &value): (&i32, &Value)| match name {
                WHvRegisterInternalActivityState => (name, value & !wake),
                _ => (name, value),
            };
            partition.set_registers(vp, registers.chain([(WHvX64RegisterTsc, self.tsc)]))?;
            partition.set_state(vp, XSAVE, &state.xsave)?;
            partition.set_state(vp, APIC, &state.apic)?;
            partition.set_registers(vp, late.iter().zip(&state.late).map(awake))
        };
        let loaded = (0..).zip(&self.vcpus).try_for_each(load);
        loaded.map_err(|error| name_registers(error, partition, model))
    }
}

/// Whether an APIC's register page holds a request that outranks its processor's priority.
fn has_deliverable(apic: &[u8]) -> bool {
    const TASK_PRIORITY: usize = 0x80;
    const IN_SERVICE: usize = 0x100;
    const REQUESTED: usize = 0x200;
    let byte = |offset: usize| apic.get(offset).copied().unwrap_or(0);
    // A class is 16 vectors, and each register of 32 starts on a multiple of 16 bytes.
    let top_class = |bits: usize| {
        let at = |class: u8| bits + usize::from(class / 2 * 16 + class % 2 * 2);
        (0..16).rfind(|class| byte(at(*class)) | byte(at(*class) + 1) != 0).unwrap_or(0)
    };
    top_class(REQUESTED) > top_class(IN_SERVICE).max(byte(TASK_PRIORITY) >> 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_above_the_processors_priority_wakes_it() {
        for (requested, in_service, task_priority, wakes) in [
            (None, None, 0, false),
            (Some(0x21), None, 0, true),
            (Some(0x21), None, 0x20, false),
            (Some(0x2f), Some(0x20), 0, false),
            (Some(0x30), Some(0x2f), 0x2f, true),
            (Some(0xff), Some(0xe0), 0, true),
        ] {
            let mut apic = [0; 1024];
            apic[0x80] = task_priority;
            for (bits, vector) in [(0x200, requested), (0x100, in_service)] {
                let Some(vector): Option<usize> = vector else { continue };
                apic[bits + vector / 32 * 16 + vector % 32 / 8] = 1 << (vector % 8);
            }
            assert_eq!(has_deliverable(&apic), wakes, "{requested:x?} over {in_service:x?}");
        }
        assert!(!has_deliverable(&[]));
    }
}
