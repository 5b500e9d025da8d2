//! Keeps glibc's name service switch from crashing a static binary.
//!
//! `nsswitch.conf` may name modules such as `myhostname` or `sss`. They are shared libraries, which a
//! static program cannot load safely. Only `files` and `dns` are built into glibc.
#![expect(unsafe_code, reason = "only glibc's own functions can do this")]

use std::ffi::{c_char, c_int};
use std::path::PathBuf;
use std::sync::Once;

/// The user's home folder: `$HOME`, or else the one in their account.
pub fn home_folder() -> Option<PathBuf> {
    if std::env::var_os("HOME").is_none_or(|home| home.is_empty()) {
        use_built_in_modules();
    }
    std::env::home_dir()
}

/// Whether this program was linked statically, and so has no dynamic loader.
pub fn is_static_binary() -> bool {
    // SAFETY: it reads a table that never changes.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

/// Call this before looking up a host or a user.
pub(crate) fn use_built_in_modules() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, modules: *const c_char) -> c_int;
    }
    static CONFIGURED: Once = Once::new();
    if !is_static_binary() {
        return;
    }
    CONFIGURED.call_once(|| {
        for (database, modules) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both are C strings, and every lookup waits for this.
            unsafe { __nss_configure_lookup(database.as_ptr(), modules.as_ptr()) };
        }
    });
}
