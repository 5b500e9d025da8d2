//! The emulated host under Debian 13's QEMU.

use crate::common::{Home, stdout};
use crate::debian::built_once;

const CLONES: usize = 16;
const ROUNDS: usize = 12;

#[test]
#[ignore = "fetches QEMU 10, and starts hundreds of guests; make test-long runs it"]
fn under_qemu_10_guests_have_avx_and_no_clone_fails() {
    let qemu = built_once("qemu-10", include_str!("scripts/build_qemu_10.sh"));
    let path = format!("{}:{}", qemu.join("bin").display(), std::env::var("PATH").unwrap());
    let home = Home::emulated_apart();
    stdout(home.command("boot base builtin --cpus 2 --memory 128M").env("PATH", path));
    assert_eq!(home.sh("exec base", "grep -cw avx2 /proc/cpuinfo"), "2");
    let sum = home.sh("exec base", "head -c 256k /dev/urandom | tee /dev/shm/data | md5sum");
    home.ok("snapshot save base warm");

    for _ in 0..ROUNDS {
        std::thread::scope(|scope| {
            for _ in 0..CLONES {
                scope.spawn(|| assert_eq!(home.sh("run warm", "md5sum < /dev/shm/data"), sum));
            }
        });
    }
    assert_eq!(home.inspect("base")["state"], "running");
}
