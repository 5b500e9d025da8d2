//! The stored form of a WHP VM's CPUs.

use ramet_snapshot::Section;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use windows_sys::Win32::System::Hypervisor::*;

use super::cpu_model::{self, CpuModel};
use super::partition::{Partition, Value};
use crate::{Error, Result};

const APIC: i32 = WHvVirtualProcessorStateTypeInterruptControllerState2;
const XSAVE: i32 = WHvVirtualProcessorStateTypeXsaveState;
const HALT_SUSPEND: Value = 1 << 1;
const INTERRUPTS_ENABLED: Value = 1 << 9;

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
    let optional = [
        (cpu_model::RDTSCP, WHvX64RegisterTscAux),
        (cpu_model::IBRS, WHvX64RegisterSpecCtrl),
        (cpu_model::TSX_CONTROL, WHvX64RegisterTsxCtrl),
        (cpu_model::MPX, WHvX64RegisterBndcfgs),
        (cpu_model::XSAVE_SUPERVISOR, WHvX64RegisterXss),
        (cpu_model::XFD, WHvX64RegisterXfd),
        (cpu_model::XFD, WHvX64RegisterXfdErr),
    ];
    let present = optional.into_iter().filter(|(flag, _)| model.has(*flag));
    always.into_iter().flatten().chain(present.map(|(_, name)| name)).collect()
}

/// Loaded after the APIC: a deadline is dropped unless the timer is in deadline mode.
fn late_registers(model: &CpuModel) -> Vec<WHV_REGISTER_NAME> {
    let deadline = model.has(cpu_model::TSC_DEADLINE).then_some(WHvX64RegisterTscDeadline);
    let events = [
        WHvRegisterPendingInterruption,
        WHvRegisterInterruptState,
        WHvRegisterPendingEvent,
        WHvRegisterInternalActivityState,
    ];
    deadline.into_iter().chain(events).collect()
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
        let vcpus = vcpus.collect::<Result<_>>()?;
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
        for (vp, state) in (0..).zip(&self.vcpus) {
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
            partition.set_registers(vp, late.iter().zip(&state.late).map(awake))?;
        }
        Ok(())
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
