//! Decides what a request runs, as whom, where and with what environment. The rules are Docker's.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ramet_protocol::control::Defaults;
use ramet_protocol::service::{Exec, Exit, Program};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::account::Account;
use crate::spawn::{Executable, Failure, Spawn};
use crate::support::Context;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Launcher {
    pub defaults: Defaults,
    pub null: File,
    /// Kept open, since a layer may remove the folder that `/proc` is mounted on.
    agent: File,
    cgroup: File,
}

impl Launcher {
    pub fn new(cgroup: File) -> io::Result<Self> {
        let null = File::options().read(true).write(true).open("/dev/null");
        Ok(Self {
            defaults: Defaults::default(),
            null: null.cannot("open /dev/null")?,
            agent: File::open("/proc/self/exe").cannot("open the agent's own file")?,
            cgroup,
        })
    }

    /// Tools run as root unless told otherwise, whoever the image's commands run as.
    pub fn account(&self, exec: &Exec) -> Result<Account, Exit> {
        let default = match exec.program {
            Program::Tool => None,
            Program::Argv | Program::Entrypoint => self.defaults.user.as_deref(),
        };
        let user = exec.user.as_deref().or(default).unwrap_or("");
        Account::look_up(user).map_err(|error| Exit::Refused(error.to_string()))
    }

    pub fn start_on_console(&self, exec: &Exec, input: Option<BorrowedFd>) -> Result<Pid, Exit> {
        let console = io::stderr();
        let stdio = [input.unwrap_or(self.null.as_fd()), console.as_fd(), console.as_fd()];
        self.start(exec, &self.account(exec)?, stdio)
    }

    pub fn start(&self, exec: &Exec, user: &Account, stdio: [BorrowedFd; 3]) -> Result<Pid, Exit> {
        let argv = command_line(exec, &self.defaults);
        let Some(&name) = argv.first() else {
            return Err(Exit::Refused("the image has no command: give one after `--`".into()));
        };
        let system = rustix::system::uname();
        let env = environment(exec, &self.defaults, &user.home, system.nodename().to_bytes());
        let workdir = self.workdir(exec);
        let c_argv = argv.iter().map(|word| c_string(&[word.as_bytes()]));
        let c_env = env.iter().map(|(key, value)| c_string(&[key, b"=", value]));
        let spawn = Spawn {
            executable: match exec.program {
                Program::Tool => Executable::Open(self.agent.as_fd()),
                _ => Executable::Search(candidates(name.as_bytes(), &env)?),
            },
            argv: c_argv.collect::<Result<_, _>>()?,
            env: c_env.collect::<Result<_, _>>()?,
            workdir: &c_string(&[workdir.as_os_str().as_bytes()])?,
            account: user,
            stdio,
            terminal: exec.terminal.is_some(),
            cgroup: self.cgroup.as_fd(),
        };
        spawn.start().map_err(|failure| match failure {
            Failure::Process(why) => Exit::Refused(format!("cannot start {name:?}: {why}")),
            Failure::Workdir(why) => Exit::Refused(format!("cannot enter {workdir:?}: {why}")),
            Failure::Exec(Errno::NOENT) => Exit::NotFound(format!("{name:?}: command not found")),
            Failure::Exec(why) => Exit::NotExecutable(format!("cannot run {name:?}: {why}")),
        })
    }

    /// A missing folder is made if it is the image's, or if this is the VM's main command.
    fn workdir(&self, exec: &Exec) -> PathBuf {
        let mut folder = PathBuf::from("/");
        folder.extend(&self.defaults.workdir);
        folder.extend(&exec.workdir);
        let may_create = exec.workdir.is_none() || exec.program == Program::Entrypoint;
        if may_create && folder != Path::new("/") && !folder.exists() {
            // If this fails, so does entering it, which is reported.
            _ = std::fs::create_dir_all(&folder);
        }
        folder
    }
}

fn command_line<'a>(exec: &'a Exec, image: &'a Defaults) -> Vec<&'a OsStr> {
    let mut words = Vec::new();
    if exec.program == Program::Entrypoint {
        words.extend(image.entrypoint.iter().map(OsStr::new));
        if exec.argv.is_empty() {
            words.extend(image.cmd.iter().map(OsStr::new));
        }
    }
    words.extend(exec.argv.iter().map(OsStr::new));
    words
}

type Variable<'a> = (&'a [u8], &'a [u8]);

fn environment<'a>(
    exec: &'a Exec,
    image: &'a Defaults,
    home: &'a str,
    hostname: &'a [u8],
) -> Vec<Variable<'a>> {
    let mut env: Vec<Variable> =
        vec![(b"PATH", PATH.as_bytes()), (b"HOSTNAME", hostname), (b"HOME", home.as_bytes())];
    if exec.terminal.is_some() {
        env.push((b"TERM", b"xterm"));
    }
    let of_image = image.env.iter().filter_map(|entry| entry.split_once('='));
    let of_image = of_image.map(|(key, value)| (key.as_bytes(), value.as_bytes()));
    let asked = exec.env.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()));
    for (key, value) in of_image.chain(asked) {
        match env.iter_mut().find(|(known, _)| *known == key) {
            Some(variable) => variable.1 = value,
            None => env.push((key, value)),
        }
    }
    env
}

fn candidates(name: &[u8], env: &[Variable]) -> Result<Vec<CString>, Exit> {
    if name.is_empty() || name.contains(&b'/') {
        return Ok(vec![c_string(&[name])?]);
    }
    let path = env.iter().find(|(key, _)| *key == b"PATH").map_or(&[][..], |(_, path)| path);
    path.split(|byte| *byte == b':')
        .map(|folder| c_string(&[if folder.is_empty() { b"." } else { folder }, b"/", name]))
        .collect()
}

fn c_string(parts: &[&[u8]]) -> Result<CString, Exit> {
    CString::new(parts.concat())
        .map_err(|_| Exit::Refused("an argument, variable or folder holds a NUL byte".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_replace_the_images_command_but_not_its_entrypoint() {
        let image =
            Defaults { entrypoint: vec!["e".into()], cmd: vec!["c".into()], ..Defaults::default() };
        let mut exec = Exec { program: Program::Entrypoint, ..Exec::default() };
        assert_eq!(command_line(&exec, &image), ["e", "c"]);
        exec.argv.push("a".into());
        assert_eq!(command_line(&exec, &image), ["e", "a"]);
        exec.program = Program::Argv;
        assert_eq!(command_line(&exec, &image), ["a"]);
    }

    #[test]
    fn the_request_overrides_the_image_which_overrides_the_defaults() {
        let image = Defaults { env: vec!["PATH=/x".into(), "A=1".into()], ..Defaults::default() };
        let exec = Exec { env: vec![("A".into(), "2".into())], ..Exec::default() };
        let env = environment(&exec, &image, "/root", b"vm");
        let env: Vec<_> = env.iter().map(|(key, value)| [*key, *value].join(&b'=')).collect();
        assert_eq!(env.join(&b' '), b"PATH=/x HOSTNAME=vm HOME=/root A=2");
    }
}
