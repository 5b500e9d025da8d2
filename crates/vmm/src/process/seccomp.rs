//! The system calls that each kind of thread may make. Every other fails with EPERM, and is logged.
//!
//! None that is allowed takes a path or reaches another process, and only the network makes sockets.

use std::io;
use std::os::fd::RawFd;

use libc::*;
use linux_raw_sys::general::{PROCFS_IOCTL_MAGIC, pm_scan_arg};
use linux_raw_sys::ioctl::{UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_WAKE, UFFDIO_ZEROPAGE};
use ramet_hypervisor::kvm::ioctls::*;
use rustix::ioctl::opcode;
use seccompiler::SeccompCmpOp;

use super::allow_list::AllowList;
use super::refused_calls;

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

const EVENT_LOOP: &[i64] = &[SYS_epoll_ctl, SYS_epoll_wait];

#[rustfmt::skip]
const STREAMS: &[i64] = &[
    SYS_writev, SYS_lseek, SYS_ftruncate, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_sendto,
    SYS_sendmsg, SYS_setsockopt, SYS_shutdown, SYS_getpid,
];

#[rustfmt::skip]
const NETWORK: &[i64] = &[
    SYS_epoll_create1, SYS_bind, SYS_connect, SYS_getsockopt, SYS_getpeername, SYS_close,
    // A thread that is only just starting.
    SYS_rseq, SYS_set_robust_list, SYS_sched_getaffinity,
];

const PAGEMAP_SCAN: u32 = opcode::read_write::<pm_scan_arg>(PROCFS_IOCTL_MAGIC, 16);

#[rustfmt::skip]
fn main_ioctls() -> Vec<u64> {
    vec![
        KVM_SIGNAL_MSI(),
        // Saving and restoring vCPUs.
        KVM_GET_REGS(), KVM_SET_REGS(), KVM_GET_SREGS(), KVM_SET_SREGS(),
        KVM_GET_DEBUGREGS(), KVM_SET_DEBUGREGS(), KVM_GET_XCRS(), KVM_SET_XCRS(),
        KVM_GET_XSAVE(), KVM_GET_XSAVE2(), KVM_SET_XSAVE(), KVM_GET_MSRS(), KVM_SET_MSRS(),
        KVM_GET_LAPIC(), KVM_SET_LAPIC(), KVM_GET_MP_STATE(), KVM_SET_MP_STATE(),
        KVM_GET_VCPU_EVENTS(), KVM_SET_VCPU_EVENTS(),
        // The TSC's offset, and the clock.
        KVM_GET_DEVICE_ATTR(), KVM_SET_DEVICE_ATTR(),
        KVM_GET_CLOCK(), KVM_SET_CLOCK(), KVM_KVMCLOCK_CTRL(),
        // Memory slots, and finding the pages that have been written.
        KVM_SET_USER_MEMORY_REGION(), KVM_PRE_FAULT_MEMORY(),
        KVM_GET_DIRTY_LOG(), KVM_CLEAR_DIRTY_LOG(), UFFDIO_REGISTER.into(), PAGEMAP_SCAN.into(),
    ]
}

pub fn filter_thread(role: Role) -> io::Result<()> {
    install(role, seccompiler::apply_filter)
}

pub fn filter_process(role: Role) -> io::Result<()> {
    install(role, seccompiler::apply_filter_all_threads)
}

fn install(
    role: Role,
    apply: fn(seccompiler::BpfProgramRef) -> seccompiler::Result<()>,
) -> io::Result<()> {
    refused_calls::log_to_stderr()?;
    let program = allow_list(role).compile().map_err(seccompiler::Error::Backend);
    program
        .and_then(|program| apply(&program))
        .map_err(|error| io::Error::other(format!("cannot confine a thread with seccomp: {error}")))
}

fn allow_list(role: Role) -> AllowList {
    let mut list = AllowList::default();
    list.allow(COMMON);
    for call in [SYS_mmap, SYS_mprotect] {
        list.allow_if(call, 2, SeccompCmpOp::MaskedEq(argument(PROT_EXEC)), 0);
    }
    match role {
        Role::Main { status } => {
            list.allow(&[DISK, WAITING, EVENT_LOOP, STREAMS, &[SYS_flock]].concat());
            list.allow_values(SYS_ioctl, 1, main_ioctls());
            list.allow_if(SYS_close, 0, SeccompCmpOp::Ne, argument(status));
            list.allow_values(SYS_fcntl, 1, [argument(F_GETFD)]);
            list.allow_values(SYS_tgkill, 0, [std::process::id().into()]);
        }
        Role::Vcpu => {
            list.allow(DISK);
            list.allow_values(SYS_ioctl, 1, [KVM_RUN(), KVM_SIGNAL_MSI(), KVM_GET_REGS()]);
        }
        Role::Pager => {
            list.allow(&[WAITING, &[SYS_sched_yield]].concat());
            let requests = [UFFDIO_COPY, UFFDIO_ZEROPAGE, UFFDIO_WAKE];
            list.allow_values(SYS_ioctl, 1, requests.map(u64::from));
        }
        Role::Network => {
            list.allow(&[WAITING, EVENT_LOOP, STREAMS, NETWORK].concat());
            list.allow_values(SYS_socket, 0, [AF_INET, AF_INET6].map(argument));
            list.allow_values(SYS_fcntl, 1, [F_GETFD, F_DUPFD_CLOEXEC].map(argument));
            list.allow_values(SYS_prctl, 0, [argument(PR_SET_NAME)]);
        }
    }
    list
}

/// A C `int`, as a filter compares it.
fn argument(value: c_int) -> u64 {
    value.cast_unsigned().into()
}
