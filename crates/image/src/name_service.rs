//! Keeps glibc's name service switch from crashing a static binary.
//!
//! `nsswitch.conf` may name modules such as `myhostname` or `sss`. They are shared libraries, which a
//! static program cannot load safely. Only `files` and `dns` are built into glibc.

use std::path::PathBuf;

/// The user's home folder: `$HOME`, or else the one in their account.
pub fn home_folder() -> Option<PathBuf> {
    if std::env::var_os("HOME").is_none_or(|home| home.is_empty()) {
        use_built_in_modules();
    }
    std::env::home_dir()
}

/// Call this before looking up a host or a user.
pub(crate) fn use_built_in_modules() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    #[expect(unsafe_code, reason = "glibc has no other way to choose them")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, modules: *const c_char) -> c_int;
        }
        static CONFIGURED: std::sync::Once = std::sync::Once::new();
        CONFIGURED.call_once(|| {
            for (database, modules) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
                // SAFETY: both are C strings, and every lookup waits for this.
                unsafe { __nss_configure_lookup(database.as_ptr(), modules.as_ptr()) };
            }
        });
    }
}
