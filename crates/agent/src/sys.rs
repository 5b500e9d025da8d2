//! The system calls that rustix has no safe form of.
#![allow(unsafe_code, reason = "ioctls and signal masks")]

use std::fs::File;
use std::io;
use std::mem::zeroed;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libc::{c_int, c_short};
use linux_raw_sys::general::rand_pool_info;
use linux_raw_sys::ioctl::{RNDADDENTROPY, RNDRESEEDCRNG};

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// # Safety
/// `argument` must be null or point to what `request` expects.
unsafe fn ioctl<T>(fd: impl AsFd, request: libc::Ioctl, argument: *const T) -> io::Result<c_int> {
    // SAFETY: the caller matches the argument to the request.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request, argument) })
}

/// Blocks `SIGCHLD`, and returns a descriptor that is readable while it is pending.
pub fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: a zeroed set is empty, it outlives the calls, and the new descriptor has no owner.
    unsafe {
        // The kernel spares init this signal anyway, and children would inherit Rust's "ignore".
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        let mut set = zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        check(libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut()))?;
        let fd = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

pub fn unblock_signals() {
    // SAFETY: a zeroed set is empty, and it outlives the call.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &zeroed(), std::ptr::null_mut()) };
}

/// Credits `entropy` to the kernel's pool, and makes every generator start again from the pool.
pub fn reseed(random: &File, entropy: [u8; 32]) -> io::Result<()> {
    /// `rand_pool_info` ends in an array of no fixed length.
    #[repr(C)]
    struct RandPoolInfo {
        header: rand_pool_info,
        bytes: [u8; 32],
    }
    let header = rand_pool_info { entropy_count: 32 * 8, buf_size: 32, buf: Default::default() };
    // SAFETY: the header is followed by as many bytes as it says. The second request takes nothing.
    unsafe {
        ioctl(random, RNDADDENTROPY.into(), &RandPoolInfo { header, bytes: entropy })?;
        ioctl(random, RNDRESEEDCRNG.into(), std::ptr::null::<()>()).map(drop)
    }
}

/// A network interface, configured through any IPv4 socket.
pub struct Interface<'a> {
    pub socket: &'a OwnedFd,
    pub name: &'static str,
}

impl Interface<'_> {
    pub fn set_up(&self, up: bool) -> io::Result<()> {
        let flags = if up { libc::IFF_UP | libc::IFF_MULTICAST } else { libc::IFF_MULTICAST };
        let ifru_flags = c_short::try_from(flags).map_err(io::Error::other)?;
        self.set(libc::SIOCSIFFLAGS, libc::__c_anonymous_ifr_ifru { ifru_flags })
    }

    pub fn set_address(&self, address: Ipv4Addr, mask: Ipv4Addr) -> io::Result<()> {
        let value = |ip| libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(ip) };
        self.set(libc::SIOCSIFADDR, value(address))?;
        self.set(libc::SIOCSIFNETMASK, value(mask))
    }

    /// Adds a route through this interface, or deletes it.
    pub fn set_route(
        &self,
        present: bool,
        to: Ipv4Addr,
        mask: Ipv4Addr,
        gateway: Option<Ipv4Addr>,
    ) -> io::Result<()> {
        let name = std::ffi::CString::new(self.name)?;
        // SAFETY: all zeros is a valid `rtentry`.
        let mut route: libc::rtentry = unsafe { zeroed() };
        route.rt_dst = socket_address(to);
        route.rt_genmask = socket_address(mask);
        route.rt_dev = name.as_ptr().cast_mut();
        route.rt_flags = libc::RTF_UP;
        if let Some(gateway) = gateway {
            route.rt_gateway = socket_address(gateway);
            route.rt_flags |= libc::RTF_GATEWAY;
        }
        let request = if present { libc::SIOCADDRT } else { libc::SIOCDELRT };
        // SAFETY: both requests read an `rtentry`, and the string that it points to outlives the call.
        unsafe { ioctl(self.socket, request, &route) }.map(drop)
    }

    fn set(&self, request: libc::Ioctl, value: libc::__c_anonymous_ifr_ifru) -> io::Result<()> {
        let mut message = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: value };
        for (to, byte) in message.ifr_name.iter_mut().zip(self.name.bytes()) {
            *to = byte.cast_signed();
        }
        // SAFETY: the requests above each read an `ifreq` that holds no pointer.
        unsafe { ioctl(self.socket, request, &message) }.map(drop)
    }
}

fn socket_address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: rustix::net::AddressFamily::INET.as_raw(), sa_data }
}
