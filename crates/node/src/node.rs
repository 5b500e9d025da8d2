//! The parts that every operation on this machine's VMs draws on.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use ramet_cgroup::{Cgroup, CpuLimits, CpuSet, Hierarchy};
use ramet_core::{Advice, Context, Error, Name, Result};
use ramet_store::{Store, names_in};
use serde::{Deserialize, Serialize};

use crate::kvm::KvmFacts;
use crate::options::Grants;
use crate::record::Record;
use crate::rewind_cache::RewindCache;
use crate::runtime::Runtime;

const MAX_PORTS: usize = 32;

/// The user's settings that apply to a node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// The host CPUs that VMs may use.
    pub cpu_fence: Option<CpuSet>,
    /// A delegated cgroup v2 folder to keep VMs under.
    pub cgroup: Option<PathBuf>,
    /// Caps a restoring VMM from its start, and not only from just before its guest runs.
    pub arm_at_spawn: bool,
}

/// The VMs of one home folder, on this machine. The emulated host runs one inside itself.
#[derive(Debug)]
pub struct Node {
    pub(crate) home: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) store: Store,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) rewinds: RewindCache,
    kvm: OnceLock<KvmFacts>,
}

impl Node {
    pub fn new(home: PathBuf, settings: Settings, runtime: Arc<dyn Runtime>) -> Self {
        let store = Store::new(&home);
        Self {
            home,
            settings,
            store,
            runtime,
            rewinds: RewindCache::default(),
            kvm: OnceLock::new(),
        }
    }

    pub(crate) fn kvm(&self) -> Result<&KvmFacts> {
        if let Some(facts) = self.kvm.get() {
            return Ok(facts);
        }
        let query = || self.runtime.query_kvm();
        let facts = KvmFacts::cached_in(&self.home, self.store.boot_id()?, query)?;
        Ok(self.kvm.get_or_init(|| facts))
    }

    pub(crate) fn cgroups(&self) -> ramet_cgroup::Result<Hierarchy> {
        Hierarchy::find(&self.home, self.settings.cgroup.as_deref())
    }

    /// The hierarchy that new VMs go into, or why they run uncapped.
    pub(crate) fn usable_cgroups(&self) -> std::result::Result<Hierarchy, String> {
        let usable =
            self.cgroups().and_then(|hierarchy| hierarchy.check_usable().map(|()| hierarchy));
        usable.map_err(|why| ramet_core::describe(&why))
    }

    /// Holds off [`Self::remove_empty_hierarchy`] until the result is dropped.
    pub(crate) fn keep_hierarchy(&self) -> Result<File> {
        let home = File::open(&self.home).and_then(|home| home.lock_shared().map(|()| home));
        home.cannot("lock the home folder")
    }

    /// Does nothing while another command is making a cgroup in it.
    pub(crate) fn remove_empty_hierarchy(&self, hierarchy: &Hierarchy) {
        if let Ok(home) = File::open(&self.home)
            && home.try_lock().is_ok()
        {
            hierarchy.remove_if_empty();
        }
    }

    /// The names in the folder of VMs, whether or not they are VMs.
    pub(crate) fn vm_names(&self) -> Result<Vec<Name>> {
        let names = names_in(&self.home.join("vms")).cannot("list VMs")?;
        Ok(names.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Prepares a record for a new VMM on this host as it is now, with `grants` in place of those
    /// that it has, where they say anything.
    pub(crate) fn grant(&self, record: &mut Record, grants: Grants) -> Result<()> {
        let grants = grants.or(record.grants.clone());
        check_grants(record, &grants)?;
        if grants.ports != record.grants.ports {
            record.ports.clear();
        }
        record.grants = grants;
        let cgroup = |hierarchy| Cgroup { hierarchy, id: record.id };
        record.cgroup = self.usable_cgroups().map(cgroup);
        record.vmm_version = ramet_protocol::ipc::VERSION;
        Ok(())
    }

    /// Whether this host can apply the record's CPU limits. With no cgroup, only the defaults pass.
    pub(crate) fn check_cpu_limits(&self, record: &Record) -> Result<()> {
        let limits = &record.grants.cpu;
        let fence = self.settings.cpu_fence.as_ref();
        match &record.cgroup {
            Ok(cgroup) => {
                let _kept = self.keep_hierarchy()?;
                Ok(cgroup.check_placement(limits.cpus.as_ref(), fence)?)
            }
            Err(_) if *limits == CpuLimits::default() && fence.is_none() => Ok(()),
            Err(why) => Err(Error::failed(why).while_trying_to("apply the CPU limits")),
        }
    }
}

/// Whether a VM like this one can have `grants`, on any host.
pub(crate) fn check_grants(record: &Record, grants: &Grants) -> Result<()> {
    grants.cpu.policy(record.spec.vcpus)?;
    if record.spec.is_bare() && (grants.network.is_some() || !grants.ports.is_empty()) {
        return Err(Error::invalid("a bare VM has no network").advise(Advice::GrantNoNetwork));
    }
    if grants.ports.len() > MAX_PORTS {
        return Err(Error::invalid(format_args!("a VM can publish at most {MAX_PORTS} ports")));
    }
    Ok(())
}
