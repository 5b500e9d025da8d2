//! Takes from the VMM all that it does not need, before its guest runs.
//!
//! Rights are per thread and are inherited, so [`drop_rights`] comes before any lasting thread.
//! Each thread then puts itself under the [`seccomp`] filter of its role.

use std::io;
use std::os::fd::{AsFd, RawFd};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr,
    RulesetStatus, Scope,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::seccomp::{self, Role};

/// Streams, consoles and clients are each bounded, and together stay under this.
const MAX_DESCRIPTORS: u16 = 2048;

/// What is enforced on a VMM. Only Landlock may be missing: without the rest, it does not start.
pub fn measures(landlock: bool) -> Vec<String> {
    let always = ["no-new-privileges", "no-capabilities", "rlimits", "seccomp"];
    always.into_iter().chain(landlock.then_some("landlock")).map(Into::into).collect()
}

/// What would be enforced on this host, or what it lacks and the fix.
pub fn check_confinement() -> Result<String, String> {
    if rustix::thread::secure_computing_mode().is_err() {
        return Err("no VM can start: this kernel lacks CONFIG_SECCOMP_FILTER".into());
    }
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let landlock = ruleset.handle_access(AccessFs::ReadFile).and_then(Ruleset::create).is_ok();
    let enforced = measures(landlock).join(", ");
    match landlock {
        true => Ok(enforced),
        false => {
            Err(format!("{enforced}, but no Landlock; add landlock to the kernel's lsm= list"))
        }
    }
}

/// Returns whether the kernel has Landlock. `any` is any open descriptor.
pub fn drop_rights(any: impl AsFd) -> io::Result<bool> {
    drop_rights_and(AccessNet::from_all(ABI::V6), any)
}

/// Confines a helper that has one thread, and keeps Internet sockets.
pub fn confine_network() -> io::Result<()> {
    drop_rights_and(AccessNet::BindTcp.into(), io::stdin())?;
    seccomp::filter_process(Role::Network)
}

fn drop_rights_and(network: BitFlags<AccessNet>, any: impl AsFd) -> io::Result<bool> {
    let most = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS.into());
    for (resource, limit) in [(Resource::Nofile, most), (Resource::Core, 0)] {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    // Growing the descriptor table waits out an RCU grace period once there are threads.
    rustix::io::fcntl_dupfd_cloexec(any, RawFd::try_from(most - 1).map_err(io::Error::other)?)?;

    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    let nothing = || {
        Ruleset::default()
            .handle_access(AccessFs::from_all(ABI::V6))?
            .handle_access(network)?
            .scope(Scope::from_all(ABI::V6))?
            .create()?
            .restrict_self()
    };
    Ok(nothing().map_err(io::Error::other)?.ruleset != RulesetStatus::NotEnforced)
}

#[cfg(test)]
#[expect(unsafe_code, reason = "ptrace has no safe wrapper")]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::{FileExt, PermissionsExt};
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::path::PathBuf;
    use std::process::{Child, Command, Stdio};

    use rustix::mm::{MapFlags, ProtFlags};
    use rustix::net::{AddressFamily, SocketType};
    use rustix::process::Pid;

    use super::*;
    use crate::process::refused_calls;

    const STATUS: RawFd = 1000;
    const ROLES: [Role; 4] =
        [Role::Main { status: STATUS }, Role::Vcpu, Role::Pager, Role::Network];
    const FOLDER: &str = "RAMET_TEST_CONFINED_IN";
    const ROUND: &str = "RAMET_TEST_CONFINED_ROUND";
    const PASSED: i32 = 42;

    /// Runs the calling test again in a process of its own, since confinement is for good. There,
    /// this calls `confined` with a folder that holds a file and a socket of the test's own.
    /// Returns what that process wrote to stderr.
    fn in_own_process(test: &str, round: usize, confined: impl FnOnce(&Targets, usize)) -> String {
        if let (Some(folder), Ok(round)) = (std::env::var_os(FOLDER), std::env::var(ROUND)) {
            confined(&Targets::new(folder.into()), round.parse().unwrap());
            std::process::exit(PASSED);
        }
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("file"), "secret").unwrap();
        let _listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([test, "--nocapture"]).env(FOLDER, folder.path()).env(ROUND, round.to_string());
        let output = child.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(PASSED), "round {round}: {said}");
        said.into()
    }

    /// What a confined thread tries to reach.
    struct Targets {
        folder: PathBuf,
        held: File,
        /// A process has one tracer, so each try gets its own. They end with their input.
        processes: [Child; 2],
    }

    impl Targets {
        /// Checks that each can be reached before any confinement.
        fn new(folder: PathBuf) -> Self {
            let held = File::open(folder.join("file")).unwrap();
            let cat = |()| Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
            let targets = Self { folder, held, processes: [(); 2].map(cat) };
            assert_eq!(targets.try_with(&targets.processes[0]), [true; 7]);
            targets
        }

        fn reachable(&self) -> [bool; 7] {
            self.try_with(&self.processes[1])
        }

        fn try_with(&self, process: &Child) -> [bool; 7] {
            let pid = Pid::from_child(process);
            [
                std::fs::read(self.folder.join("file")).is_ok(),
                std::fs::write(self.folder.join("new"), "").is_ok(),
                // SAFETY: seizing a process touches none of our memory.
                unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid.as_raw_pid(), 0usize, 0usize) == 0 },
                self.held.set_permissions(PermissionsExt::from_mode(0o600)).is_ok(),
                UnixStream::connect(self.folder.join("socket")).is_ok(),
                rustix::process::test_kill_process(pid).is_ok(),
                rustix::io::ioctl_fionread(&self.held).is_ok(),
            ]
        }
    }

    #[test]
    fn landlock_alone_keeps_files_and_processes_out_of_reach() {
        in_own_process("landlock_alone", 0, |targets, _| {
            let has_landlock = drop_rights(&targets.held).unwrap();
            assert!(has_landlock, "this test needs landlock in the kernel's lsm= list");
            assert_eq!(targets.reachable()[..3], [false; 3]);
        });
    }

    #[test]
    fn seccomp_alone_keeps_every_file_socket_and_process_out_of_reach() {
        for round in 0..ROLES.len() {
            in_own_process("seccomp_alone", round, |targets, round| try_as(ROLES[round], targets));
        }
    }

    #[test]
    fn a_refused_call_fails_with_eperm_and_is_logged_a_bounded_number_of_times() {
        let log = in_own_process("a_refused_call", 0, |targets, _| {
            seccomp::filter_thread(Role::Vcpu).unwrap();
            assert_eq!(rustix::io::ioctl_fionread(&targets.held), Err(rustix::io::Errno::PERM));
            for _ in 0..100 {
                let error = File::open(targets.folder.join("file")).unwrap_err();
                assert_eq!(error.raw_os_error(), Some(libc::EPERM));
            }
        });
        let lines: Vec<_> = log.lines().collect();
        assert_eq!(lines[0], "seccomp: refused system call 16 (ioctl 0x541b)");
        assert_eq!(lines[1], "seccomp: refused system call 257");
        assert_eq!(lines.len() as u64, refused_calls::MAX_LINES);
    }

    fn maps(protection: ProtFlags) -> rustix::io::Result<()> {
        let anywhere = std::ptr::null_mut();
        let protection = protection | ProtFlags::READ;
        // SAFETY: the kernel picks an address that nothing uses.
        unsafe { rustix::mm::mmap_anonymous(anywhere, 4096, protection, MapFlags::PRIVATE) }
            .map(drop)
    }

    fn try_as(role: Role, targets: &Targets) {
        let (near, _far) = UnixStream::pair().unwrap();
        seccomp::filter_thread(role).unwrap();
        assert_eq!(targets.reachable(), [false; 7]);
        assert_eq!(maps(ProtFlags::EXEC), Err(rustix::io::Errno::PERM));
        assert_eq!(maps(ProtFlags::WRITE), Ok(()));
        let socket =
            |family| rustix::net::socket(family, SocketType::DGRAM, None).map(std::mem::forget);
        assert_eq!(socket(AddressFamily::INET).is_ok(), matches!(role, Role::Network));
        // SAFETY: no descriptor has either number.
        let close = |fd| (unsafe { libc::close(fd) }, io::Error::last_os_error().kind());
        let status = close(STATUS);
        let other = close(STATUS + 1);
        assert_eq!(status != other, matches!(role, Role::Main { .. }), "{status:?}");
        let sends = rustix::net::send(&near, b"x", rustix::net::SendFlags::empty()).is_ok();
        assert_eq!(sends, matches!(role, Role::Main { .. } | Role::Network));
        assert!(targets.held.read_at(&mut [0; 9], 0).unwrap() == 6, "what it holds still works");
        std::mem::forget((near, _far));
    }
}
