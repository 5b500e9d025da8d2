//! Whose jobs and files a request means, and where they live.

use std::path::{Path, PathBuf};

use ramet_protocol::service::{Exec, Program};

use crate::account::Account;
use crate::launch::Launcher;

/// Sandbox clients expect to be this account.
const CUSTOMARY: &str = "user";

pub struct Resident {
    name: String,
    account: Account,
    folder: PathBuf,
}

impl Resident {
    pub fn find(user: Option<String>, launcher: &Launcher) -> Result<Self, String> {
        let look_up = |name: &str| Account::look_up(name).map(|account| (name.to_owned(), account));
        let (name, account) = match user.or_else(|| launcher.defaults.user.clone()) {
            Some(name) => look_up(&name)?,
            None => look_up(CUSTOMARY).or_else(|_| look_up("root")).or_else(|_| look_up("0"))?,
        };
        let folders = launcher.defaults.workdir.iter().chain([&account.home]).map(Path::new);
        let folder = folders.filter(|folder| *folder != "/").find(|folder| folder.is_dir());
        Ok(Self { name, folder: Path::new("/").join(folder.unwrap_or(Path::new(""))), account })
    }

    pub fn adopt(self, exec: &mut Exec) {
        let asked = Path::new(exec.workdir.as_deref().unwrap_or_default());
        let workdir = match asked.strip_prefix("~") {
            Ok(rest) => Path::new(&self.account.home).join(rest),
            Err(_) => self.folder.join(asked),
        };
        exec.workdir = Some(workdir.into());
        exec.env.splice(..0, ["USER", "LOGNAME"].map(|key| (key.into(), self.name.clone().into())));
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
