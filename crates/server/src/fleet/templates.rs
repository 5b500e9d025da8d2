//! What clients may start. A name from a client is only ever looked up here, never in the store.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Mutex;

use jiff::Timestamp;
use ramet_manager::{ErrorKind, Name, Ramet, Shape};
use serde::{Deserialize, Serialize};

use super::{Sandbox, lock};
use crate::secret::random_id;
use crate::store::Shelf;
use crate::{Error, Result, Settings};

const BUILTIN: &str = "builtin";
/// What an SDK asks for when its caller names nothing.
const DEFAULT: &str = "base";

/// `[NAME=]SOURCE`: a snapshot or an image, and what clients call it.
#[derive(Clone, Debug)]
pub struct Listed {
    name: String,
    source: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub name: String,
    pub snapshot: Name,
    pub cpus: u8,
    pub memory: u64,
    pub env: BTreeMap<String, String>,
}

/// One that a client made. Its template's name is its id.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub template: Template,
    pub name: Option<String>,
    pub sandbox: String,
    pub created: Timestamp,
    #[serde(skip)]
    unfinished: bool,
}

pub struct Templates {
    ramet: Ramet,
    listed: BTreeMap<String, Template>,
    /// Oldest first.
    snapshots: Mutex<Vec<Snapshot>>,
    most: usize,
    shelf: Shelf,
}

impl FromStr for Listed {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, source) = text.split_once('=').unwrap_or((text, text));
        if name.is_empty() || source.is_empty() {
            return Err(Error::invalid("write a snapshot or an image, or NAME=SNAPSHOT|IMAGE"));
        }
        Ok(Self { name: name.into(), source: source.into() })
    }
}

impl Listed {
    /// As in `ramet run`, a snapshot's name wins over an image's.
    fn prepare(&self, ramet: &Ramet) -> Result<Template> {
        let saved = self.source.parse().ok().map(|name| ramet.inspect_snapshot(&name));
        let info = match saved {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            Some(Ok(info)) => info,
            _ => ramet.inspect_snapshot(&ramet.template(&self.source, &Shape::default())?)?,
        };
        if info.image.is_none() {
            let why =
                format_args!("{} is bare, and runs no commands; list a Linux one", self.source);
            return Err(Error::invalid(why));
        }
        let (name, env) = (self.name.clone(), BTreeMap::new());
        Ok(Template { name, snapshot: info.name, cpus: info.cpus, memory: info.memory_bytes, env })
    }
}

impl Snapshot {
    pub fn id(&self) -> &str {
        &self.template.name
    }

    pub fn answers_to(&self, name: &str) -> bool {
        self.id() == name || self.name.as_deref() == Some(untagged(name))
    }
}

/// SDKs may add this tag to a name. There are no others.
fn untagged(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

impl Templates {
    pub(super) fn open(ramet: &Ramet, settings: &Settings, shelf: Shelf) -> Result<Self> {
        let mut listed = BTreeMap::new();
        for one in [&BUILTIN.parse()?].into_iter().chain(&settings.templates) {
            listed.insert(one.name.clone(), one.prepare(ramet)?);
        }
        let fallback = Template { name: DEFAULT.into(), ..listed[BUILTIN].clone() };
        listed.entry(DEFAULT.into()).or_insert(fallback);

        let stored = ramet.snapshots()?;
        let (mut snapshots, lost): (Vec<Snapshot>, _) = (shelf.load()?.into_iter())
            .partition(|one: &Snapshot| stored.iter().any(|it| it.name == one.template.snapshot));
        lost.iter().try_for_each(|one| shelf.remove(one.id()))?;
        snapshots.sort_by_key(|one| one.created);
        let (ramet, most) = (ramet.clone(), settings.max_snapshots);
        Ok(Self { ramet, listed, snapshots: Mutex::new(snapshots), most, shelf })
    }

    pub fn find(&self, name: &str) -> Result<Template> {
        let listed = self.listed.get(name).or_else(|| self.listed.get(untagged(name))).cloned();
        listed.or_else(|| Some(self.snapshot(name)?.template)).ok_or_else(|| {
            let names: Vec<_> = self.listed.keys().map(String::as_str).collect();
            Error::not_found(format_args!(
                "there is no template {name:?}; this server has {}, and --template adds more",
                names.join(", ")
            ))
        })
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        lock(&self.snapshots).iter().filter(|one| !one.unfinished).cloned().collect()
    }

    fn snapshot(&self, name: &str) -> Option<Snapshot> {
        lock(&self.snapshots).iter().rfind(|one| !one.unfinished && one.answers_to(name)).cloned()
    }

    /// A name that is in use moves to the new snapshot, and the old one is removed.
    pub(super) fn save(
        &self,
        of: &Sandbox,
        like: &Template,
        name: Option<String>,
    ) -> Result<Snapshot> {
        let name = name.map(|name| untagged(&name).parse::<Name>()).transpose()?;
        let name = name.map(|name| name.to_string());
        if let Some(name) = name.as_ref().filter(|name| self.listed.contains_key(*name)) {
            let why =
                format_args!("{name:?} is one of the server's templates; choose another name");
            return Err(Error::conflict(why));
        }
        let (id, sandbox, created) = (random_id(), of.id.clone(), Timestamp::now());
        let template =
            Template { snapshot: format!("e2b-{id}").parse()?, name: id, ..like.clone() };
        let new = Snapshot { template, name, sandbox, created, unfinished: true };
        let replaced = new.name.as_ref().and_then(|name| self.snapshot(name));
        let replaced = replaced.filter(|old| old.name == new.name);

        let mut snapshots = lock(&self.snapshots);
        if snapshots.len() - usize::from(replaced.is_some()).min(snapshots.len()) >= self.most {
            return Err(Error::full(format_args!(
                "this server allows {} snapshots; delete some, or raise --max-snapshots",
                self.most
            )));
        }
        snapshots.push(new.clone());
        drop(snapshots);
        (self.shelf.put(new.id(), &new, true))
            .and_then(|()| Ok(self.ramet.save(&of.vm, &new.template.snapshot, false)?))
            .inspect_err(|_| _ = self.forget(&new))?;
        for one in lock(&self.snapshots).iter_mut().filter(|one| one.id() == new.id()) {
            one.unfinished = false;
        }
        replaced.map_or(Ok(()), |old| self.forget(&old)).map(|()| new)
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        if self.listed.contains_key(name) {
            let why = format_args!("{name:?} is one of the server's templates, and stays");
            return Err(Error::conflict(why));
        }
        let missing = || Error::not_found(format_args!("there is no snapshot {name:?}"));
        self.forget(&self.snapshot(name).ok_or_else(missing)?)
    }

    fn forget(&self, snapshot: &Snapshot) -> Result<()> {
        match self.ramet.remove_snapshot(&snapshot.template.snapshot) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => lock(&self.snapshots).retain(|one| one.id() != snapshot.id()),
        }
        self.shelf.remove(snapshot.id())
    }
}
