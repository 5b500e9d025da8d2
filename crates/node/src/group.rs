//! Clones that are made together: all of them, or none, even if the command is killed.
//!
//! Each one's record names the group, and the group has a locked marker folder until the last clone
//! is running. Removing the marker commits them all at once. A marker that is there but not locked
//! proves that its command died, and recovery then removes each clone that names it.

use std::fs::File;

use ramet_core::{Context, Id, Result, found};
use ramet_store::{Folder, TemporaryFolders};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupIs {
    BeingMade,
    Committed,
    Abandoned,
}

/// Dropping it abandons the group.
pub struct Group {
    pub id: Id,
    marker: Folder,
}

impl Group {
    pub fn begin(temporary: &TemporaryFolders) -> Result<Self> {
        let id = Id::random();
        Ok(Self { id, marker: temporary.claim(id)? })
    }

    pub fn remove_marker(&self) -> Result<()> {
        std::fs::remove_dir(&self.marker.path).cannot("commit the clones")
    }

    /// Keeps the marker from coming back after a power cut, which would have the clones removed.
    pub fn sync(&self) -> Result<()> {
        let parent = self.marker.path.parent().expect("it is in the home folder");
        File::open(parent).and_then(|parent| parent.sync_all()).cannot("commit the clones")
    }
}

pub fn state_of(temporary: &TemporaryFolders, id: Id) -> Result<GroupIs> {
    let look = || {
        let Some(marker) = found(Folder::open(temporary.path_of(id)))? else {
            return Ok(GroupIs::Committed);
        };
        let is_free = marker.try_lock_shared()?;
        std::io::Result::Ok(if is_free { GroupIs::Abandoned } else { GroupIs::BeingMade })
    };
    look().cannot("look at a group of clones")
}
