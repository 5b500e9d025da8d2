//! The user that a job or a file request acts for, and the folder that it starts in.

use std::path::{Path, PathBuf};

use ramet_protocol::service::{Exec, Program};

use crate::account::{Account, UnknownAccount};
use crate::launch::Launcher;

/// Sandbox clients expect to be this account.
const DEFAULT_USER: &str = "user";

pub struct SandboxUser {
    name: String,
    account: Account,
    folder: PathBuf,
}

impl SandboxUser {
    pub fn find(user: Option<String>, launcher: &Launcher) -> Result<Self, UnknownAccount> {
        let look_up = |name: &str| Account::look_up(name).map(|account| (name.to_owned(), account));
        let (name, account) = match user.or_else(|| launcher.defaults.user.clone()) {
            Some(name) => look_up(&name)?,
            None => look_up(DEFAULT_USER).or_else(|_| look_up("root")).or_else(|_| look_up("0"))?,
        };
        let folders = launcher.defaults.workdir.iter().chain([&account.home]).map(Path::new);
        let folder = folders.filter(|folder| *folder != "/").find(|folder| folder.is_dir());
        let folder = Path::new("/").join(folder.unwrap_or(Path::new("")));
        Ok(Self { name, account, folder })
    }

    pub fn apply_to(self, exec: &mut Exec) {
        let asked = Path::new(exec.workdir.as_deref().unwrap_or_default());
        let workdir = match asked.strip_prefix("~") {
            Ok(rest) => Path::new(&self.account.home).join(rest),
            Err(_) => self.folder.join(asked),
        };
        exec.workdir = Some(workdir.into());
        // These go first, so that the request's own variables override them.
        let names = ["USER", "LOGNAME"].map(|key| (key.into(), self.name.clone().into()));
        exec.env.splice(..0, names);
        exec.user = Some(self.name);
    }

    pub fn files_tool(self) -> Exec {
        let Account { uid, gid, home, .. } = self.account;
        Exec {
            argv: ["files".into(), uid.to_string(), gid.to_string(), home].map(Into::into).into(),
            program: Program::Tool,
            workdir: Some(self.folder.into()),
            ..Exec::default()
        }
    }
}
