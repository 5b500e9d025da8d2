//! Cgroups on plain folders that are laid out as the kernel would.

use std::fs;
use std::path::Path;

use ramet_core::Id;

use super::*;
use crate::membership::Membership;

const HOME: &str = "/home/someone/ramet";

fn lay_out(root: &Path, files: &[(&str, &str)]) {
    for (path, text) in files {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

fn find(files: &[(&str, &str)]) -> (tempfile::TempDir, Result<Hierarchy>) {
    let mount = tempfile::tempdir().unwrap();
    lay_out(mount.path(), files);
    let found = Hierarchy::find_under(mount.path(), &Membership::default(), HOME.as_ref(), None);
    (mount, found)
}

#[test]
fn version_2_is_used_only_where_it_has_the_cpu_controller() {
    let (_mount, unified) = find(&[("cgroup.controllers", "cpuset cpu io")]);
    assert!(matches!(unified, Ok(Hierarchy::V2 { .. })));
    let (_mount, hybrid) = find(&[("cgroup.controllers", "cpuset io"), ("cpu/tasks", "")]);
    assert!(matches!(hybrid, Ok(Hierarchy::V1 { cpuset: None, .. })));
    assert!(matches!(find(&[("cgroup.controllers", "io")]).1, Err(Error::NoCgroup)));
}

#[test]
fn a_hierarchy_belongs_to_one_home_and_lists_only_the_cgroups_of_vms() {
    let (_mount, hierarchy) = find(&[("cgroup.controllers", "cpu")]);
    let hierarchy = hierarchy.unwrap();
    assert!(hierarchy.belongs_to(HOME.as_ref()) && !hierarchy.belongs_to("/a/copy".as_ref()));
    let id = Id::random();
    lay_out(hierarchy.cpu_folder(), &[(&format!("{id}/cpu.max"), ""), ("other/cpu.max", "")]);
    assert_eq!(hierarchy.ids(), [id]);
}

#[test]
fn a_placement_must_lie_inside_the_fence_and_the_fence_inside_the_host() {
    let (_mount, hierarchy) =
        find(&[("cgroup.controllers", "cpu"), ("cpuset.cpus.effective", "0-3")]);
    let cgroup = Cgroup { hierarchy: hierarchy.unwrap(), id: Id::random() };
    let files = [("cgroup.subtree_control", "cpu cpuset"), ("cpuset.cpus", "")];
    lay_out(cgroup.hierarchy.cpu_folder(), &files);
    let check = |cpus: &str, fence: &str| {
        cgroup.check_placement(Some(&cpus.parse().unwrap()), Some(&fence.parse().unwrap()))
    };
    assert!(check("1", "0-1").is_ok());
    assert!(matches!(check("2", "0-1"), Err(Error::OutsideFence { .. })));
    assert!(matches!(check("2", "2-4"), Err(Error::FenceOutsideHost { .. })));
}

#[test]
fn arming_writes_the_quota_and_the_burst_or_fails() {
    let (_mount, hierarchy) = find(&[("cgroup.controllers", "cpu")]);
    let cgroup = Cgroup { hierarchy: hierarchy.unwrap(), id: Id::random() };
    let policy = CpuLimits { burst_us: Some(7), ..Default::default() }.policy(2).unwrap();
    assert!(matches!(cgroup.arm(&policy), Err(Error::File { .. })));
    lay_out(&cgroup.cpu_folder(), &[("cpu.max", ""), ("cpu.max.burst", "")]);
    cgroup.arm(&policy).unwrap();
    let read = |file| fs::read_to_string(cgroup.cpu_folder().join(file)).unwrap();
    assert_eq!([read("cpu.max"), read("cpu.max.burst")], ["200000 100000", "7"]);
}

#[test]
fn in_a_container_only_its_own_subtree_is_used() {
    const POD: &str = "kubepods.slice/pod.slice/container.scope";
    let pod_leaf = format!("{POD}/ramet-leaf");
    // What /proc/self/cgroup says, its namespaces, where the mount lists it, and the expected parent.
    for (listed, has_pid_namespace, has_cgroup_namespace, found_in, expected) in [
        ("user.slice/session-1.scope", false, false, "user.slice/session-1.scope", Some("")),
        ("", true, true, "", Some("")),
        ("ramet-leaf", true, true, "ramet-leaf", Some("")),
        (POD, true, false, POD, Some(POD)),
        (POD, false, false, POD, Some(POD)),
        (&pod_leaf, true, false, &pod_leaf, Some(POD)),
        ("unknown/engine", true, false, "unknown/engine", Some("unknown/engine")),
        // Only the container's own cgroup is mounted.
        (POD, true, false, "", Some("")),
        // The node's cgroups are mounted into a cgroup namespace.
        ("", true, true, POD, None),
    ] {
        let mount = tempfile::tempdir().unwrap();
        let own = mount.path().join(found_in);
        lay_out(&own, &[("cgroup.procs", &format!("1\n{}\n", std::process::id()))]);
        for level in own.ancestors().take_while(|level| level.starts_with(mount.path())) {
            lay_out(level, &[("cgroup.controllers", "cpu")]);
        }
        let list = format!("0::/{listed}\n");
        let membership = Membership { list, has_pid_namespace, has_cgroup_namespace };
        let found = Hierarchy::find_under(mount.path(), &membership, HOME.as_ref(), None).ok();
        let parent = found.as_ref().map(|found| found.cpu_folder().parent().unwrap());
        assert_eq!(parent, expected.map(|path| mount.path().join(path)).as_deref(), "{listed}");
    }
}
