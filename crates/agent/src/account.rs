//! Resolves `USER[:GROUP]` as Docker does, from `/etc/passwd` and `/etc/group` alone.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

const MAX_TABLE_SIZE: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UnknownAccount {
    #[error("there is no user {0:?} in the guest's /etc/passwd: add it, or give a number")]
    User(String),
    #[error("there is no group {0:?} in the guest's /etc/group: add it, or give a number")]
    Group(String),
}

impl Account {
    pub fn look_up(spec: &str) -> Result<Self, UnknownAccount> {
        Self::resolve(spec, &table("/etc/passwd"), &table("/etc/group"))
    }

    fn resolve(spec: &str, passwd: &str, group_table: &str) -> Result<Self, UnknownAccount> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() { "0" } else { user };
        let entry = match parse_id(user) {
            Some(_) => users(passwd).find(|entry| entry.uid == user),
            None => users(passwd).find(|entry| entry.name == user),
        };
        let uid = parse_id(entry.map_or(user, |entry| entry.uid));
        let uid = uid.ok_or_else(|| UnknownAccount::User(user.into()))?;
        let home = match entry {
            Some(entry) if !entry.home.is_empty() => entry.home.into(),
            _ => "/".into(),
        };
        if !group.is_empty() {
            let gid = resolve_group(group, group_table)?;
            return Ok(Self { uid, gid, groups: vec![gid], home });
        }
        let gid = entry.and_then(|entry| parse_id(entry.gid)).unwrap_or(0);
        let mut all_groups = vec![gid];
        if let Some(entry) = entry {
            let joined = groups(group_table).filter(|group| group.has_member(entry.name));
            let ids = joined.filter_map(|group| parse_id(group.gid));
            all_groups.extend(ids.filter(|other| *other != gid));
        }
        Ok(Self { uid, gid, groups: all_groups, home })
    }
}

fn resolve_group(name_or_id: &str, table: &str) -> Result<u32, UnknownAccount> {
    if let Some(gid) = parse_id(name_or_id) {
        return Ok(gid);
    }
    let entry = groups(table).find(|entry| entry.name == name_or_id);
    entry
        .and_then(|entry| parse_id(entry.gid))
        .ok_or_else(|| UnknownAccount::Group(name_or_id.into()))
}

/// To the kernel, the largest id means "leave it as it is", which would be root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// A line of `/etc/passwd`.
#[derive(Clone, Copy)]
pub struct UserEntry<'a> {
    pub name: &'a str,
    pub uid: &'a str,
    gid: &'a str,
    home: &'a str,
}

/// A line of `/etc/group`.
pub struct GroupEntry<'a> {
    pub name: &'a str,
    pub gid: &'a str,
    members: &'a str,
}

impl GroupEntry<'_> {
    fn has_member(&self, user: &str) -> bool {
        self.members.split(',').any(|member| member == user)
    }
}

pub fn users(table: &str) -> impl Iterator<Item = UserEntry<'_>> {
    let entries = table.lines().map(fields);
    entries.map(|[name, _password, uid, gid, _comment, home]| UserEntry { name, uid, gid, home })
}

pub fn groups(table: &str) -> impl Iterator<Item = GroupEntry<'_>> {
    let entries = table.lines().map(fields);
    entries.map(|[name, _password, gid, members]| GroupEntry { name, gid, members })
}

/// Those that are missing are empty.
fn fields<const N: usize>(line: &str) -> [&str; N] {
    let mut fields = line.split(':');
    std::array::from_fn(|_| fields.next().unwrap_or_default())
}

/// A table that is missing is empty, and one that is a pipe must not stall the agent.
pub fn table(path: &str) -> String {
    let mut bytes = Vec::with_capacity(1024);
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        _ = file.take(MAX_TABLE_SIZE).read_to_end(&mut bytes);
    }
    String::from_utf8(bytes).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> Result<Account, UnknownAccount> {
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
