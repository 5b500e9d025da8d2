//! `files UID GID HOME`: answers file requests on the socket that is its stdin.

mod client;
mod entry;
mod transfer;
mod usage;
mod watch;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use ramet_protocol::files::{Reply, Request};

use self::client::Client;
use self::entry::Describer;
use crate::support::Context;

pub fn serve() -> io::Result<()> {
    let client = Client::from_arguments()?;
    while let Ok(request) = client.receive() {
        match answer(&client, request) {
            Ok(reply) => client.reply(reply)?,
            Err(error) => return client.reply_with_failure(&error),
        }
    }
    Ok(())
}

fn answer(client: &Client, request: Request) -> io::Result<Reply> {
    // Resolves the path, and names it and the verb in any error.
    let on_path = |verb: &str, path: &str, act: &dyn Fn(&Path) -> io::Result<Reply>| {
        let path = client.resolve(path)?;
        act(&path).cannot(format_args!("{verb} {}", path.display()))
    };
    match request {
        Request::Stat { path } => on_path("find", &path, &stat),
        Request::List { path, depth } => {
            on_path("list", &path, &|path| Describer::new().list(path, depth).map(Reply::Entries))
        }
        Request::MakeFolder { path } => on_path("make", &path, &|path| make_folder(client, path)),
        Request::Move { from, to } => on_path("move", &from, &|from| rename(client, from, &to)),
        Request::Remove { path } => on_path("remove", &path, &remove),
        Request::Read { path } => on_path("read", &path, &|path| {
            transfer::download(client, path)?;
            Ok(Reply::Done)
        }),
        Request::Write { path, metadata } => on_path("write", &path, &|path| {
            transfer::upload(client, path, &metadata)?;
            stat(path)
        }),
        Request::Watch { path, recursive, entries } => on_path("watch", &path, &|path| {
            watch::run(client, path, watch::Options { recursive, entries })
        }),
        Request::Usage => usage::measure().map(Reply::Usage).cannot("measure the guest"),
        Request::Data(_) | Request::Done => Err(ErrorKind::InvalidInput.into()),
    }
}

fn stat(path: &Path) -> io::Result<Reply> {
    Describer::new().describe(path).map(Reply::Entry)
}

fn make_folder(client: &Client, path: &Path) -> io::Result<Reply> {
    if !path.is_dir() && path.exists() {
        return Err(ErrorKind::NotADirectory.into());
    }
    client.make_parents(path)?;
    client.make_folder(path)?;
    stat(path)
}

fn rename(client: &Client, from: &Path, to: &str) -> io::Result<Reply> {
    let to = client.resolve(to)?;
    // A missing source must not leave new folders behind.
    from.symlink_metadata()?;
    client.make_parents(&to)?;
    fs::rename(from, &to)?;
    stat(&to)
}

/// What is not there is as good as removed.
fn remove(path: &Path) -> io::Result<Reply> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Ok(status) if status.is_dir() => fs::remove_dir_all(path)?,
        _ => fs::remove_file(path)?,
    }
    Ok(Reply::Done)
}
