//! Takes from the VMM all that it does not need, before its guest runs.
//!
//! Rights are per thread and are inherited, so [`drop_rights`] comes before any lasting thread.
//! The system-call filter reaches all threads at once, and comes last.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, RawFd};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, Ruleset, RulesetAttr, RulesetStatus, Scope,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

/// Streams, consoles and clients are each bounded, and together stay under this.
const MAX_DESCRIPTORS: u16 = 2048;

/// Calls that act only on descriptors that the VMM holds, or on its own memory and threads.
/// None takes a path, makes a socket or reaches another process.
#[rustfmt::skip]
const CALLS: &[i64] = {
    use libc::*;
    &[
        SYS_read, SYS_write, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_fstat, SYS_ftruncate,
        SYS_fdatasync, SYS_poll, SYS_ppoll, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg,
        SYS_setsockopt, SYS_shutdown, SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex, SYS_getrandom,
        SYS_clock_gettime, SYS_getpid, SYS_gettid, SYS_rt_sigreturn, SYS_rt_sigprocmask, SYS_sigaltstack,
        SYS_restart_syscall, SYS_exit, SYS_exit_group,
        // A thread that is only just starting.
        SYS_rseq, SYS_set_robust_list, SYS_sched_getaffinity,
    ]
};

#[rustfmt::skip]
const NETWORK_CALLS: &[i64] = {
    use libc::*;
    &[
        SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_bind, SYS_connect, SYS_getsockopt,
        SYS_getpeername, SYS_close,
    ]
};

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

/// The type and number of ioctls, and how many follow in a row. The kernel compiles the filter on
/// a clone's clock, so an aligned run is one rule.
#[rustfmt::skip]
const IOCTLS: &[(u16, u16)] = &[
    (0xae80, 4), (0xae84, 1), (0xaea2, 1), // KVM_RUN, and registers
    (0xaea4, 4), (0xaecf, 1), // the FPU, and KVM_SIGNAL_MSI
    (0xae88, 2), (0xaee1, 1), (0xaee2, 1), // MSRs, and the TSC's offset
    (0xae8e, 2), (0xae98, 2), (0xae9f, 1), (0xaea0, 2), // the APIC, the run state and events
    (0xae7b, 1), (0xae7c, 1), (0xaead, 1), // the clock
    (0xae46, 1), // KVM_SET_USER_MEMORY_REGION
    (0xaa00, 1), (0xaa02, 2), (0xaa04, 1), // userfaultfd
    (0x6610, 1), // PAGEMAP_SCAN
];

/// Returns whether the kernel has Landlock. `any` is any open descriptor.
pub fn drop_rights(any: impl AsFd) -> io::Result<bool> {
    drop_rights_and(AccessNet::from_all(ABI::V6), any)
}

/// Confines the network process, which keeps Internet sockets. `prepare` starts its threads.
pub fn confine_network<T>(prepare: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    drop_rights_and(AccessNet::BindTcp.into(), io::stdin())?;
    let prepared = prepare()?;
    let rules = || {
        let mut rules = common_rules()?;
        rules.extend(NETWORK_CALLS.iter().map(|call| (*call, Vec::new())));
        rules.extend([
            (libc::SYS_socket, vec![only(0, Eq, libc::AF_INET)?, only(0, Eq, libc::AF_INET6)?]),
            (
                libc::SYS_fcntl,
                vec![only(1, Eq, libc::F_GETFD)?, only(1, Eq, libc::F_DUPFD_CLOEXEC)?],
            ),
        ]);
        Ok(rules)
    };
    apply(rules()).map(|()| prepared)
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

/// Every other call fails with EPERM. Closing `status` would drop the lock by which the manager
/// finds this process to kill it.
pub fn filter_calls(status: RawFd) -> io::Result<()> {
    let rules = || {
        let ioctls = IOCTLS
            .iter()
            .map(|(first, count)| only(1, MaskedEq(count.wrapping_neg().into()), (*first).into()));
        let mut rules = common_rules()?;
        rules.extend([
            (libc::SYS_ioctl, ioctls.collect::<Result<_, _>>()?),
            (libc::SYS_close, vec![only(0, Ne, status)?]),
            (libc::SYS_fcntl, vec![only(1, Eq, libc::F_GETFD)?]),
        ]);
        Ok(rules)
    };
    apply(rules())
}

fn only(argument: u8, test: SeccompCmpOp, value: i32) -> Result<SeccompRule, BackendError> {
    let value = value.cast_unsigned().into();
    SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
}

fn common_rules() -> Result<Rules, BackendError> {
    let not_executable = only(2, MaskedEq(libc::PROT_EXEC.cast_unsigned().into()), 0)?;
    let mut rules: Rules = CALLS.iter().map(|call| (*call, Vec::new())).collect();
    rules.extend([
        (libc::SYS_mmap, vec![not_executable.clone()]),
        (libc::SYS_mprotect, vec![not_executable]),
        (libc::SYS_prctl, vec![only(0, Eq, libc::PR_SET_NAME)?]),
        (libc::SYS_tgkill, vec![only(0, Eq, std::process::id().cast_signed())?]),
    ]);
    Ok(rules)
}

fn apply(rules: Result<Rules, BackendError>) -> io::Result<()> {
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let filter = rules.and_then(|rules| {
        SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)
    });
    let program = filter.and_then(BpfProgram::try_from).map_err(io::Error::other)?;
    seccompiler::apply_filter_all_threads(&program).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::process::Command;

    use super::*;

    const FOLDER: &str = "RAMET_TEST_CONFINED_IN";

    /// Runs itself again, since confinement is for good. All that it tries is the test's own.
    #[test]
    fn a_confined_process_reaches_no_file_socket_or_process() {
        let Some(folder) = std::env::var_os(FOLDER).map(std::path::PathBuf::from) else {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("file"), "secret").unwrap();
            let _listener = UnixListener::bind(folder.path().join("socket")).unwrap();
            let mut child = Command::new(std::env::current_exe().unwrap());
            let child =
                child.arg("a_confined_process").env(FOLDER, folder.path()).output().unwrap();
            let said = String::from_utf8_lossy(&child.stdout);
            return assert!(child.status.success() && said.contains("1 passed"), "{said}");
        };
        let (file, parent) = (folder.join("file"), rustix::process::getppid().unwrap());
        let held = std::fs::File::open(&file).unwrap();
        let attempts = || {
            [
                std::fs::read(&file).is_ok(),
                std::fs::write(folder.join("new"), "").is_ok(),
                held.set_permissions(PermissionsExt::from_mode(0o600)).is_ok(),
                UnixStream::connect(folder.join("socket")).is_ok(),
                rustix::process::test_kill_process(parent).is_ok(),
                rustix::io::ioctl_fionread(&held).is_ok(),
            ]
        };
        assert_eq!(attempts(), [true; 6]);
        if drop_rights(&held).unwrap() {
            assert_eq!(attempts()[..2], [false; 2], "Landlock holds by itself");
        }
        filter_calls(-1).unwrap();
        assert_eq!(attempts(), [false; 6]);
        assert!(io::read_to_string(&held).unwrap() == "secret", "what it holds still works");
    }
}
