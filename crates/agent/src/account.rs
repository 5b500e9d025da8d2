//! Resolves `USER[:GROUP]` as Docker does, from `/etc/passwd` and `/etc/group` alone.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

const LONGEST_TABLE: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

impl Account {
    pub fn look_up(spec: &str) -> Result<Self, String> {
        Self::resolve(spec, &table("/etc/passwd"), &table("/etc/group"))
    }

    fn resolve(spec: &str, passwd: &str, groups: &str) -> Result<Self, String> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let entry = rows(passwd).find(|row| row[if id(user).is_some() { 2 } else { 0 }] == user);
        let uid =
            id(user).or_else(|| id(entry?[2])).ok_or_else(|| unknown("user", user, "passwd"))?;
        let home = entry.map(|row| row[5]).filter(|home| !home.is_empty()).unwrap_or("/").into();
        if !group.is_empty() {
            let gid = id(group).or_else(|| id(rows(groups).find(|row| row[0] == group)?[2]));
            let gid = gid.ok_or_else(|| unknown("group", group, "group"))?;
            return Ok(Self { uid, gid, groups: vec![gid], home });
        }
        let gid = entry.and_then(|row| id(row[3])).unwrap_or(0);
        let joined = rows(groups)
            .filter(|row| entry.is_some_and(|user| row[3].split(',').any(|name| name == user[0])))
            .filter_map(|row| id(row[2]).filter(|other| *other != gid));
        Ok(Self { uid, gid, groups: [gid].into_iter().chain(joined).collect(), home })
    }
}

/// To the kernel, the largest id means "leave it as it is", which would be root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

fn unknown(kind: &str, name: &str, file: &str) -> String {
    format!("there is no {kind} {name:?} in the guest's /etc/{file}: add it, or give a number")
}

pub fn rows(table: &str) -> impl Iterator<Item = [&str; 6]> {
    table.lines().map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

/// A table that is missing is empty, and one that is a pipe must not stall the agent.
pub fn table(path: &str) -> String {
    let mut bytes = Vec::with_capacity(1024);
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        _ = file.take(LONGEST_TABLE).read_to_end(&mut bytes);
    }
    String::from_utf8(bytes).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> Result<Account, String> {
        let passwd = "root:x:0:0::/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\n";
        Account::resolve(spec, passwd, "users:x:100:\nwheel:x:10:bob,ann\n")
    }

    #[test]
    fn users_and_groups_resolve_by_name_or_number() {
        for (spec, uid, groups, home) in [
            ("", 0, &[0][..], "/root"),
            ("ann", 1000, &[100, 10], "/home/ann"),
            ("1000", 1000, &[100, 10], "/home/ann"),
            ("ann:wheel", 1000, &[10], "/home/ann"),
            ("7", 7, &[0], "/"),
            ("7:8", 7, &[8], "/"),
        ] {
            let expected =
                Account { uid, gid: groups[0], groups: groups.into(), home: home.into() };
            assert_eq!(resolve(spec), Ok(expected), "{spec}");
        }
    }

    #[test]
    fn unknown_names_and_impossible_ids_are_refused() {
        for spec in ["bob", "ann:staff", "4294967295", "-1"] {
            assert!(resolve(spec).is_err(), "{spec}");
        }
    }
}
