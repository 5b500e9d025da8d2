//! What is known of a VM, kept in its folder.
//!
//! The file has two slots, and a change overwrites the older. So a reader needs no lock, a crash
//! leaves the state before it, and no rename makes the file system start a write to disk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use ramet_hypervisor::Platform;
use ramet_protocol::wire;
use ramet_snapshot::{Section, Sections};
use ramet_vmm::api::Timings;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::local::cgroup::Leaf;
use crate::local::store::{Layers, Pages, Spec};
use crate::name::Id;
use crate::{Grants, Name, Port, RestoreInfo, State};

const SLOT: u64 = 8 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// Counts changes.
    pub serial: u64,
    /// Names its cgroup.
    pub id: Id,
    pub state: State,
    pub reason: Option<String>,
    /// It ends with the command that made it.
    pub throwaway: bool,
    pub created: SystemTime,
    pub spec: Spec,
    /// The host that its guest last booted on.
    pub platform: Platform,
    #[serde(with = "StoredGrants")]
    pub grants: Grants,
    /// The cgroup of its VMM, or why it has none.
    pub cgroup: Result<Leaf, String>,
    /// The [`ramet_vmm::api::VERSION`] of its VMM.
    pub api: u32,
    /// Whether its VMM is under Landlock.
    pub landlock: bool,
    /// What lies under its disk's overlay.
    pub disk: Layers,
    /// What its VMM was restored from.
    pub origin: Option<Ancestor>,
    /// What its next snapshot is a difference from, if it has not just booted.
    pub parent: Option<(Ancestor, Pages)>,
    pub generation: Id,
    pub restore: Option<RestoreInfo>,
    pub timings: Timings,
    /// Where the ports of its present VMM are bound.
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ancestor {
    pub id: Id,
    /// The nearest that is a published snapshot.
    pub name: Option<Name>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Grants")]
struct StoredGrants {
    cpu: crate::CpuLimits,
    network: Option<crate::Policy>,
    ports: Vec<Port>,
    #[serde(skip)]
    disk: crate::DiskLimits,
}

#[derive(Serialize, Deserialize)]
struct StoredDiskLimits(crate::DiskLimits);

impl Section for StoredDiskLimits {
    const KIND: &'static str = "disk-limits";
    const VERSION: u32 = 1;
}

impl Section for Record {
    const KIND: &'static str = "vm";
    const VERSION: u32 = 1;
}

impl Record {
    /// The newest whole record, if one was ever written.
    pub fn read(file: &File) -> ramet_snapshot::Result<Option<Self>> {
        let both = [Self::read_slot(file, 0)?, Self::read_slot(file, 1)?];
        match both.into_iter().flatten().max_by_key(|record| record.serial) {
            // Changes may have kept pace with our reading.
            None => Self::read_slot(file, 0),
            newest => Ok(newest),
        }
    }

    /// Whether nobody has stored a change since this was stored. Any would start at the other slot.
    pub fn is_latest(&self, file: &File) -> bool {
        let other = Self::read_slot(file, (self.serial + 1) % 2);
        matches!(other, Ok(Some(other)) if other.serial < self.serial)
    }

    fn read_slot(file: &File, slot: u64) -> ramet_snapshot::Result<Option<Self>> {
        let bytes: ByteBuf = match wire::receive(positioned_io::Cursor::new_pos(file, slot * SLOT))
        {
            Ok(bytes) => bytes,
            // A disk that fails must not pass for a VM that was never created.
            Err(error) if error.raw_os_error().is_some() => return Err(error.into()),
            Err(_) => return Ok(None),
        };
        match Sections::from_bytes(&bytes) {
            // A write that was cut off, or is still under way.
            Err(ramet_snapshot::Error::Damaged(_)) => Ok(None),
            sections => {
                let sections = sections?;
                let mut record: Self = sections.get()?;
                record.grants.disk =
                    sections.find::<StoredDiskLimits>()?.map(|it| it.0).unwrap_or_default();
                Ok(Some(record))
            }
        }
    }

    pub fn write(&mut self, file: &File) -> ramet_snapshot::Result<()> {
        self.serial += 1;
        let (mut sections, mut bytes) = (Sections::default(), Vec::new());
        sections.put(self);
        sections.put(&StoredDiskLimits(self.grants.disk));
        wire::encode(&ByteBuf::from(sections.to_bytes()?), &mut bytes);
        // After a failure, the next try must not overwrite the only good slot.
        Ok(file.write_all_at(&bytes, self.serial % 2 * SLOT).inspect_err(|_| self.serial -= 1)?)
    }

    /// The layer files that the VM needs links to.
    pub fn layer_names(&self) -> Vec<String> {
        let parent = self.parent.iter().flat_map(|(_, pages)| pages.file_names());
        self.disk.file_names().chain(parent).collect()
    }
}
