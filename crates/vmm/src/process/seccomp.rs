//! The system calls that each kind of thread may make. Every other fails with EPERM.
//!
//! None that is allowed takes a path or reaches another process, and only the network makes sockets.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Closing `status` would drop the lock by which the manager finds this process to kill it.
    Main {
        status: RawFd,
    },
    /// Runs the guest and its devices, so it is the most exposed.
    Vcpu,
    Pager,
    Network,
}

/// A thread's own memory and signals, and files that the process holds.
#[rustfmt::skip]
const COMMON: &[i64] = &[
    SYS_write, SYS_pread64, SYS_fstat, SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_futex,
    SYS_getrandom, SYS_clock_gettime, SYS_gettid, SYS_rt_sigreturn, SYS_rt_sigprocmask,
    SYS_sigaltstack, SYS_restart_syscall, SYS_exit, SYS_exit_group,
];

const DISK: &[i64] = &[SYS_pwrite64, SYS_fdatasync];

const WAITING: &[i64] = &[SYS_read, SYS_poll, SYS_ppoll];

#[rustfmt::skip]
const STREAMS: &[i64] = &[
    SYS_writev, SYS_lseek, SYS_ftruncate, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_sendto,
    SYS_sendmsg, SYS_setsockopt, SYS_shutdown, SYS_getpid,
];

#[rustfmt::skip]
const NETWORK: &[i64] = &[
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_bind, SYS_connect, SYS_getsockopt,
    SYS_getpeername, SYS_close,
    // A thread that is only just starting.
    SYS_rseq, SYS_set_robust_list, SYS_sched_getaffinity,
];

/// The type and number of an ioctl, and how many follow in a row. The kernel compiles a filter on
/// a clone's clock, so an aligned run is one rule.
type Ioctls = &'static [(u16, u16)];

#[rustfmt::skip]
const MAIN_IOCTLS: Ioctls = &[
    (0xae81, 1), (0xae82, 2), (0xae84, 1), (0xaea2, 1), // registers
    (0xaea4, 4), (0xaecf, 1), // the FPU, and KVM_SIGNAL_MSI
    (0xae88, 2), (0xaee1, 1), (0xaee2, 1), // MSRs, and the TSC's offset
    (0xae8e, 2), (0xae98, 2), (0xae9f, 1), (0xaea0, 2), // the APIC, the run state and events
    (0xae7b, 1), (0xae7c, 1), (0xaead, 1), // the clock
    (0xae46, 1), (0xae42, 1), (0xaec0, 1), // memory slots, and their dirty log
    (0xaa00, 1), (0x6610, 1), // tracking writes, and PAGEMAP_SCAN
];

/// `KVM_RUN`, `KVM_GET_REGS` and `KVM_SIGNAL_MSI`.
const VCPU_IOCTLS: Ioctls = &[(0xae80, 2), (0xaea5, 1)];

/// Supplying pages, and waking those who wait for them.
const PAGER_IOCTLS: Ioctls = &[(0xaa02, 2), (0xaa04, 1)];

pub fn filter_thread(role: Role) -> io::Result<()> {
    seccompiler::apply_filter(&compile(role).map_err(io::Error::other)?).map_err(refused)
}

pub fn filter_process(role: Role) -> io::Result<()> {
    let program = compile(role).map_err(io::Error::other)?;
    seccompiler::apply_filter_all_threads(&program).map_err(refused)
}

fn refused(error: seccompiler::Error) -> io::Error {
    io::Error::other(format!("cannot confine a thread with seccomp: {error}"))
}

fn compile(role: Role) -> Result<BpfProgram, BackendError> {
    let (calls, ioctls): (&[&[i64]], Ioctls) = match role {
        Role::Main { .. } => (&[COMMON, DISK, WAITING, STREAMS], MAIN_IOCTLS),
        Role::Vcpu => (&[COMMON, DISK], VCPU_IOCTLS),
        Role::Pager => (&[COMMON, WAITING, &[SYS_sched_yield]], PAGER_IOCTLS),
        Role::Network => (&[COMMON, WAITING, STREAMS, NETWORK], &[]),
    };
    let mut rules: BTreeMap<_, _> = calls.concat().into_iter().map(|call| (call, vec![])).collect();
    let mut allow = |call, argument, test: SeccompCmpOp, value: i32| {
        let value = value.cast_unsigned().into();
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        Ok(())
    };
    for call in [SYS_mmap, SYS_mprotect] {
        allow(call, 2, MaskedEq(PROT_EXEC.cast_unsigned().into()), 0)?;
    }
    for (first, count) in ioctls {
        allow(SYS_ioctl, 1, MaskedEq(count.wrapping_neg().into()), (*first).into())?;
    }
    match role {
        Role::Main { status } => {
            allow(SYS_close, 0, Ne, status)?;
            allow(SYS_fcntl, 1, Eq, F_GETFD)?;
            allow(SYS_tgkill, 0, Eq, std::process::id().cast_signed())?;
        }
        Role::Network => {
            allow(SYS_socket, 0, Eq, AF_INET)?;
            allow(SYS_socket, 0, Eq, AF_INET6)?;
            allow(SYS_fcntl, 1, Eq, F_GETFD)?;
            allow(SYS_fcntl, 1, Eq, F_DUPFD_CLOEXEC)?;
            allow(SYS_prctl, 0, Eq, PR_SET_NAME)?;
        }
        Role::Vcpu | Role::Pager => {}
    }
    let refuse = SeccompAction::Errno(EPERM.cast_unsigned());
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}
