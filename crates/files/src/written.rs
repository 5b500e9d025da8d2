//! What one layer has made so far, in little enough memory for millions of files.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

/// Paths are kept as keyed hashes, which an archive cannot make collide.
#[derive(Default)]
pub(crate) struct WrittenPaths {
    key: RandomState,
    /// Folders that the layer created. All that is in them is its own, and needs no record.
    new_folders: BTreeSet<u64>,
    /// What it put in older folders, and the folders above that.
    others: BTreeSet<u64>,
}

impl WrittenPaths {
    pub fn add_new_folder(&mut self, path: &Path) {
        if !self.is_in_new_folder(path) {
            self.add(path);
            self.new_folders.insert(self.key.hash_one(path));
        }
    }

    pub fn add(&mut self, path: &Path) {
        if self.is_in_new_folder(path) {
            return;
        }
        for made in path.ancestors() {
            if !self.others.insert(self.key.hash_one(made)) {
                break;
            }
        }
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.others.contains(&self.key.hash_one(path)) || self.is_in_new_folder(path)
    }

    fn is_in_new_folder(&self, path: &Path) -> bool {
        path.ancestors().any(|folder| self.new_folders.contains(&self.key.hash_one(folder)))
    }
}
