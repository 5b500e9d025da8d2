//! Bad input gets one clear error, and leaves nothing behind.

use crate::common::{Home, probe_image, refusal};
use crate::{assert_clean, filled};

#[test]
fn a_bad_kernel_is_refused_with_the_cause() {
    let home = Home::native();
    let image = ramet_probe::IMAGE;
    let no_note: Vec<u8> =
        image.iter().map(|byte| if *byte == b'X' { b'Y' } else { *byte }).collect();
    for (bytes, cause) in [
        (None, "No such file"),
        (Some(&b""[..]), "ELF"),
        (Some(b"#!/bin/sh\n"), "ELF"),
        (Some(&image[..5000]), "cut short"),
        (Some(&no_note), "no PVH entry point"),
    ] {
        let path = home.path.join("kernel");
        bytes.into_iter().for_each(|bytes| std::fs::write(&path, bytes).unwrap());
        refusal(home.command("boot vm --bare --kernel").arg(path), cause);
    }
    assert_clean(&home);
}

#[test]
fn bad_names_and_sizes_are_refused_with_the_rule() {
    let home = Home::native();
    for (arguments, cause) in [
        ("../x", "is not a name"),
        ("vm --memory 1K", "64 MiB to 64 GiB"),
        ("vm --memory 999T", "64 MiB to 64 GiB"),
        ("vm --memory much", "a size like 512M"),
        ("vm --cpus 33", "1..=32"),
        ("vm --max-memory 600M", "multiple of 128 MiB"),
        ("vm --memory 1G --memory-zone id=a,size=64M", "sum of the zones"),
        ("vm --memory-zone id=a,size=64M,host_numa_node=999", "NUMA node"),
        ("vm --cpu-quota-us 10", "--cpu-quota-us must be from 1000"),
        ("vm --cpuset-cpus 8000", "outside the fence"),
    ] {
        refusal(
            home.command(&format!("boot {arguments} --bare --kernel")).arg(probe_image()),
            cause,
        );
    }
    for line in ["clone none", "snapshot rm none", "snapshot export none"] {
        home.refuses(line, "there is no snapshot named none");
    }
    for line in
        ["rm -f none", "fork none", "exec none -- true", "logs none", "snapshot save none s"]
    {
        home.refuses(line, "there is no VM named none");
    }
    assert_clean(&home);
}

#[test]
fn a_name_that_is_taken_stays_with_its_vm() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let vm = home.start_one(&format!("clone {snapshot} --name mine"));
    vm.console().poke(1, 7).unwrap();
    home.refuses(&format!("clone {snapshot} --name mine"), "already exists");
    home.refuses("rm mine", "pass -f");
    home.refuses("exec mine -- true", "is bare");
    home.refuses(&format!("run {snapshot} -- true"), "is bare");
    home.refuses(&format!("clone {snapshot} -n 0"), "from 1 to 4096");
    assert_eq!(vm.console().peek(1).unwrap(), Some(7));
    drop(vm);
    assert_clean(&home);
}

#[test]
fn settings_are_read_as_people_write_them_or_refused_by_name() {
    let home = Home::native();
    let config = home.path.join("config.toml");
    let host = || crate::common::stdout(home.command("host status").env_remove("RAMET_HOST"));
    std::fs::write(&config, "\u{feff}# mine\r\nhost = 'emulated'\r\n").unwrap();
    assert!(host().starts_with("host: emulated"));
    home.ok("host use native");
    assert!(host().starts_with("host: native"));
    std::fs::write(&config, "cpu_fense = \"0\"\n").unwrap();
    home.refuses("ls", "unknown field `cpu_fense`");
    std::fs::remove_file(config).unwrap();
    refusal(home.command("ls").env("RAMET_CPU_FENCE", "all"), "RAMET_CPU_FENCE");
}

#[test]
fn a_users_own_kernel_needs_no_stock_kernel() {
    let home = Home::native();
    let [root, cache] = ["root", "empty-cache"].map(|name| home.path.join(name));
    std::fs::create_dir_all(root.join("etc")).unwrap();
    // The boot gets as far as loading it.
    let kernel = home.path.join("kernel");
    std::fs::write(&kernel, b"\x7fELF").unwrap();
    let mut boot = home.command("boot vm --kernel");
    boot.args([&kernel, &root]).env("RAMET_CACHE", &cache);
    refusal(&mut boot, "cannot boot");
    assert!(!cache.exists());
}
