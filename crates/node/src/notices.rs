//! Tells the user what this host does not give their VMs, though they did not ask for it.

use std::path::Path;
use std::sync::Once;

use crate::record::Record;
use crate::state::Lifetime;

/// Holds the reason for running uncapped that was last given.
const TOLD_FILE: &str = "uncapped.cache";

pub fn after_launch(home: &Path, record: &Record) {
    // A command may start thousands of VMs.
    static TOLD: Once = Once::new();
    match (record.lifetime, &record.cgroup) {
        (Lifetime::Lasting, cgroup) => TOLD.call_once(|| {
            if let Err(why) = cgroup {
                tracing::warn!("{}", uncapped(why));
            }
            let hierarchy = cgroup.as_ref().ok().map(|cgroup| &cgroup.hierarchy);
            if let Some(ending) = ramet_cgroup::what_ends_vms(hierarchy) {
                tracing::warn!("{ending}");
            }
        }),
        // The stderr of a `run` is its command's, so this is said once for the home folder.
        (Lifetime::Throwaway, Err(why)) => {
            let path = home.join(TOLD_FILE);
            if !std::fs::read_to_string(&path).is_ok_and(|told| told == *why) {
                tracing::warn!("{}", uncapped(why));
                _ = std::fs::write(path, why);
            }
        }
        (Lifetime::Throwaway, Ok(_)) => {}
    }
}

pub fn uncapped(why: &str) -> String {
    format!("VMs run uncapped: {why}")
}
