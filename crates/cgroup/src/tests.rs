//! Cgroups on plain folders that are laid out as the kernel would.

use std::fs;
use std::path::Path;

use ramet_core::Id;

use super::*;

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
    let found = Hierarchy::find_under(mount.path(), HOME.as_ref(), None);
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
