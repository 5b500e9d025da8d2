//! The system calls that each kind of thread may make. Every other fails with EPERM.
//!
//! None that is allowed takes a path or reaches another process, and only the network makes sockets.

use std::io;
use std::os::fd::RawFd;

use libc::*;

use super::bpf::{ALLOW, Program, REFUSE, filter, if_argument, if_call};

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

const DISK: &[i64] = &[SYS_pwrite64, SYS_fdatasync, SYS_fallocate, SYS_fstatfs];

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

/// An ioctl is known by its type and number.
const IOCTL_NAME: i32 = 0xffff;

#[rustfmt::skip]
const MAIN_IOCTLS: &[i32] = &[
    0xae81, 0xae82, 0xae83, 0xae84, 0xaea2, // registers
    0xaea4, 0xaea5, 0xaea6, 0xaea7, 0xaecf, // the FPU, and KVM_SIGNAL_MSI
    0xae88, 0xae89, 0xaee1, 0xaee2, // MSRs, and the TSC's offset
    0xae8e, 0xae8f, 0xae98, 0xae99, 0xae9f, 0xaea0, 0xaea1, // the APIC, the run state and events
    0xae7b, 0xae7c, 0xaead, // the clock
    0xae46, 0xae42, 0xaec0, 0xaed5, // memory slots, their dirty log, and pre-faulting
    0xaa00, 0x6610, // tracking writes, and PAGEMAP_SCAN
];

/// `KVM_RUN`, `KVM_GET_REGS` and `KVM_SIGNAL_MSI`.
const VCPU_IOCTLS: &[i32] = &[0xae80, 0xae81, 0xaea5];

/// Supplying pages, and waking those who wait for them.
const PAGER_IOCTLS: &[i32] = &[0xaa02, 0xaa03, 0xaa04];

pub fn filter_thread(role: Role) -> io::Result<()> {
    seccompiler::apply_filter(&compile(role)).map_err(refused)
}

pub fn filter_process(role: Role) -> io::Result<()> {
    seccompiler::apply_filter_all_threads(&compile(role)).map_err(refused)
}

fn refused(error: seccompiler::Error) -> io::Error {
    io::Error::other(format!("cannot confine a thread with seccomp: {error}"))
}

fn compile(role: Role) -> Program {
    let only = |calls: &[i64], argument, mask, values: &[i32]| {
        if_call(calls, &[if_argument(argument, mask, values, &[ALLOW]), vec![REFUSE]].concat())
    };
    let free = |groups: &[&[i64]]| if_call(&groups.concat(), &[ALLOW]);
    let ioctls = |names| only(&[SYS_ioctl], 1, IOCTL_NAME, names);
    let mut rules = match role {
        Role::Main { status } => vec![
            ioctls(MAIN_IOCTLS),
            free(&[COMMON, DISK, WAITING, STREAMS, &[SYS_flock]]),
            if_call(
                &[SYS_close],
                &[if_argument(0, !0, &[status], &[REFUSE]), vec![ALLOW]].concat(),
            ),
            only(&[SYS_fcntl], 1, !0, &[F_GETFD]),
            only(&[SYS_tgkill], 0, !0, &[std::process::id().cast_signed()]),
        ],
        Role::Vcpu => vec![ioctls(VCPU_IOCTLS), free(&[COMMON, DISK])],
        Role::Pager => vec![ioctls(PAGER_IOCTLS), free(&[COMMON, WAITING, &[SYS_sched_yield]])],
        Role::Network => vec![
            free(&[COMMON, WAITING, STREAMS, NETWORK]),
            only(&[SYS_socket], 0, !0, &[AF_INET, AF_INET6]),
            only(&[SYS_fcntl], 1, !0, &[F_GETFD, F_DUPFD_CLOEXEC]),
            only(&[SYS_prctl], 0, !0, &[PR_SET_NAME]),
        ],
    };
    rules.push(only(&[SYS_mmap, SYS_mprotect], 2, PROT_EXEC, &[0]));
    filter(&rules.concat())
}
