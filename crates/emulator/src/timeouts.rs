//! How long the supervisor gives each step of the host's life. Its callers wait a little longer.

use std::time::Duration;

pub const BOOT_TIMEOUT: Duration = Duration::from_secs(120);
/// For all of the host's VMs together.
pub const STOP_VMS_TIMEOUT: Duration = Duration::from_secs(300);
pub const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(30);
pub const SHUTDOWN_TIMEOUT: Duration = STOP_VMS_TIMEOUT.saturating_add(POWER_OFF_TIMEOUT);
