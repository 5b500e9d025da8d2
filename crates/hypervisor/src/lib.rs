//! What the VMM needs of a hypervisor: vCPUs with local APICs, memory, interrupts and a clock.

mod cpu_model;
mod error;
mod interface;
#[cfg(target_os = "linux")]
pub mod kvm;
mod platform;
mod tsc;
pub mod whp;

pub use cpu_model::CpuModel;
pub use error::{Error, Result};
pub use interface::{Address, Bus, Exit, Hypervisor, Kicker, Msi, Vcpu, Vm, WithVcpus};
pub use platform::{Feature, Platform};
