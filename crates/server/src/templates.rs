//! What clients may start. A name from a client is only ever looked up here, never in the store.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use ramet_manager::{ErrorKind, Name, Ramet, Shape};

use crate::error::{Error, Result};
use crate::pins::{Pin, Pins};
use crate::record::{Record, Snapshot, Template, manager_name};
use crate::secret::random_id;
use crate::settings::{ListedTemplate, SettingNames, Settings};
use crate::store::{Durability, RecordFolder};
use crate::sync::lock;

const BUILTIN: &str = "builtin";
/// What an SDK asks for when its caller names nothing.
const DEFAULT: &str = "base";

pub struct Templates {
    pub pins: Pins,
    ramet: Ramet,
    /// One whose snapshot is damaged holds the error that a client gets for it.
    listed: BTreeMap<String, Result<Template>>,
    snapshots: Mutex<ClientSnapshots>,
    max_snapshots: usize,
    names: SettingNames,
    folder: RecordFolder<Snapshot>,
}

#[derive(Default)]
struct ClientSnapshots {
    /// Oldest first.
    saved: Vec<Snapshot>,
    being_saved: usize,
}

impl Templates {
    pub fn open(
        ramet: &Ramet,
        settings: &Settings,
        folder: RecordFolder<Snapshot>,
        pins: Pins,
    ) -> Result<Self> {
        let mut templates = Self {
            pins,
            ramet: ramet.clone(),
            listed: BTreeMap::new(),
            snapshots: Mutex::default(),
            max_snapshots: settings.max_snapshots,
            names: settings.names,
            folder,
        };
        for listed in [&BUILTIN.parse()?].into_iter().chain(&settings.templates) {
            templates.add_listed(listed)?;
        }
        let builtin = templates.listed[BUILTIN].clone();
        let default = builtin.map(|builtin| Template { name: DEFAULT.into(), ..builtin });
        templates.listed.entry(DEFAULT.into()).or_insert(default);
        templates.load_snapshots()?;
        Ok(templates)
    }

    pub fn find(&self, name: &str) -> Result<Template> {
        if let Some(listed) = self.listed.get(name).or_else(|| self.listed.get(untagged(name))) {
            return listed.clone();
        }
        if let Some(snapshot) = self.find_snapshot(name) {
            return Ok(snapshot.template);
        }
        let listed: Vec<_> = self.listed.keys().map(String::as_str).collect();
        Err(Error::not_found(format_args!(
            "there is no template {name:?}; this server has {}, and {} adds more",
            listed.join(", "),
            self.names.templates
        )))
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        lock(&self.snapshots).saved.clone()
    }

    /// A name that is in use moves to the new snapshot, and the old one is removed.
    pub fn save(&self, sandbox: &Record, name: Option<String>) -> Result<Snapshot> {
        let name = name.map(|name| self.check_name(&name)).transpose()?;
        let has_the_name = |snapshot: &Snapshot| name.is_some() && snapshot.name == name;

        let mut snapshots = lock(&self.snapshots);
        let staying = snapshots.saved.iter().filter(|snapshot| !has_the_name(snapshot)).count();
        if staying + snapshots.being_saved >= self.max_snapshots {
            return Err(Error::limit_reached(format_args!(
                "this server allows {} snapshots; delete some, or raise {}",
                self.max_snapshots, self.names.max_snapshots
            )));
        }
        snapshots.being_saved += 1;
        drop(snapshots);

        let outcome = self.capture(sandbox, name.clone());
        let mut snapshots = lock(&self.snapshots);
        snapshots.being_saved -= 1;
        let new = outcome?;
        let replaced = snapshots.saved.iter().rfind(|snapshot| has_the_name(snapshot)).cloned();
        snapshots.saved.push(new.clone());
        drop(snapshots);
        if let Some(replaced) = replaced {
            self.remove(replaced.id())?;
        }
        Ok(new)
    }

    /// Sandboxes that came from it can still be rewound to it.
    pub fn delete(&self, name: &str) -> Result<()> {
        if self.listed.contains_key(name) {
            let why = format_args!("{name:?} is one of the server's templates, and stays");
            return Err(Error::conflict(why));
        }
        let missing = || Error::not_found(format_args!("there is no snapshot {name:?}"));
        self.remove(self.find_snapshot(name).ok_or_else(missing)?.id())
    }

    /// As in `ramet run`, a snapshot's name wins over an image's.
    fn add_listed(&mut self, listed: &ListedTemplate) -> Result<()> {
        let saved = listed.source.parse().ok().map(|name| self.pins.pin(&name));
        let pin = match saved {
            Some(Ok(pin)) => Ok(pin),
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(Error::failed(error)),
            _ => Ok(self.pins.pin(&self.ramet.template(&listed.source, &Shape::default())?)?),
        };
        let template = pin.and_then(|pin| self.describe(listed, pin));
        match &template {
            Err(error) if error.status.is_client_error() => return Err(error.clone()),
            Err(error) => tracing::warn!(event = "damaged", template = listed.name, %error),
            Ok(_) => {}
        }
        self.listed.insert(listed.name.clone(), template);
        Ok(())
    }

    fn describe(&self, listed: &ListedTemplate, snapshot: Pin) -> Result<Template> {
        let info = self.ramet.inspect_snapshot(&snapshot).map_err(Error::failed)?;
        if let Some(damage) = info.damaged {
            return Err(Error::failed(format_args!("{} is damaged: {damage}", listed.source)));
        }
        if info.image.is_none() {
            let why =
                format_args!("{} is bare, and runs no commands; list a Linux one", listed.source);
            return Err(Error::invalid(why));
        }
        Ok(Template {
            name: listed.name.clone(),
            snapshot,
            cpus: info.cpus,
            memory: info.memory_bytes,
            env: BTreeMap::new(),
        })
    }

    fn load_snapshots(&self) -> Result<()> {
        let mut saved = Vec::new();
        for mut snapshot in self.folder.load()?.records {
            match self.pins.pin(&manager_name(snapshot.id())?) {
                Ok(pin) => snapshot.template.snapshot = pin,
                // Its save was cut short, or the operator has removed it.
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    _ = self.folder.remove(snapshot.id());
                    continue;
                }
                // It stays in the list, so that a client can delete it.
                Err(error) => tracing::warn!(event = "damaged", snapshot = snapshot.id(), %error),
            }
            saved.push(snapshot);
        }
        saved.sort_by_key(|snapshot| snapshot.created);
        lock(&self.snapshots).saved = saved;
        Ok(())
    }

    fn find_snapshot(&self, name: &str) -> Option<Snapshot> {
        lock(&self.snapshots).saved.iter().rfind(|snapshot| answers_to(snapshot, name)).cloned()
    }

    fn check_name(&self, name: &str) -> Result<String> {
        let name = untagged(name).parse::<Name>()?.to_string();
        if self.listed.contains_key(&name) {
            let why =
                format_args!("{name:?} is one of the server's templates; choose another name");
            return Err(Error::conflict(why));
        }
        Ok(name)
    }

    /// The record comes first, so that a server that is killed leaves no snapshot that has none.
    fn capture(&self, sandbox: &Record, name: Option<String>) -> Result<Snapshot> {
        let id = random_id();
        let saved_as = manager_name(&id)?;
        let mut snapshot = Snapshot {
            template: Template {
                name: id.clone(),
                snapshot: Arc::new(saved_as.clone()),
                ..sandbox.spec.template.clone()
            },
            name,
            sandbox: sandbox.id.clone(),
            created: Timestamp::now(),
        };
        let save_and_pin = || -> Result<Pin> {
            self.folder.put(&snapshot, Durability::Synced)?;
            self.ramet.save(&manager_name(&sandbox.id)?, &saved_as, false)?;
            Ok(self.pins.pin(&saved_as)?)
        };
        snapshot.template.snapshot = save_and_pin().inspect_err(|_| _ = self.remove(&id))?;
        Ok(snapshot)
    }

    fn remove(&self, id: &str) -> Result<()> {
        if let Err(error) = self.ramet.remove_snapshot(&manager_name(id)?)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error.into());
        }
        lock(&self.snapshots).saved.retain(|snapshot| snapshot.id() != id);
        self.folder.remove(id)
    }
}

pub fn answers_to(snapshot: &Snapshot, name: &str) -> bool {
    snapshot.id() == name || snapshot.name.as_deref() == Some(untagged(name))
}

/// SDKs may add this tag to a name. There are no others.
fn untagged(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}
