//! A VM's network and its published ports, through the VM's life and their own deaths.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{Home, Vm, eventually, scaled, signal};
use crate::network::{clone_with, dial, greeter, listener, status_at_far_end};
use crate::warm_clone;

/// A snapshot that echoes on port 7.
fn echo_snapshot() -> String {
    let source = warm_clone();
    source.home.sh(&format!("exec -d {source}"), "nc -ll -p 7 -e cat");
    eventually("the server listens", || source.sh("netstat -ltn").contains(":7 "));
    source.save()
}

fn address_of(vm: &Vm) -> String {
    vm.inspect()["ports"][0]["host"].as_str().unwrap().to_owned()
}

/// A connection on which the guest has answered.
fn echoed(address: &str) -> std::io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])?;
    Ok(stream)
}

/// Kills the one process that holds the other end of `stream`, or else its parent and then it.
fn kill_far_end(stream: &TcpStream, fields: &[&str]) {
    eventually("one process holds the connection", || {
        status_at_far_end(stream, "Pid").lines().count() == 1
    });
    let pids: Vec<i32> =
        fields.iter().map(|field| status_at_far_end(stream, field).parse().unwrap()).collect();
    for pid in pids {
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap();
        assert!(name.starts_with("ramet-"), "{pid} is {name}");
        kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    }
}

#[test]
fn a_network_and_a_port_come_back_when_their_processes_die() {
    let home = Home::linux();
    let open = greeter();
    let (held, held_port) = listener();
    let vm = home.start_one(&format!("clone {} --allow 127.0.0.1 -p 0:7", echo_snapshot()));
    let address = address_of(&vm);

    // A supervisor sees to the first deaths, and the next command on the VM to the second.
    for victims in [&["Pid"][..], &["PPid", "Pid"]] {
        home.sh(&format!("exec -d {vm}"), &format!("sleep 1000 | nc 10.0.2.2 {held_port}"));
        kill_far_end(&held.accept().unwrap().0, victims);
        eventually("the network is back", || vm.sh(&dial(open)) == "hello");

        kill_far_end(&echoed(&address).unwrap(), victims);
        eventually("the port is back", || address_of(&vm) == address && echoed(&address).is_ok());
    }
    let log = home.ok(&format!("logs {vm}"));
    assert!(log.contains("ramet-network ended") && log.contains("ramet-relay ended"), "{log}");
}

#[test]
fn a_picked_port_stays_the_same_while_it_is_free_and_a_new_one_is_printed() {
    let home = Home::linux();
    let vm = clone_with("-p 0:7");
    let first = address_of(&vm);
    for line in [
        format!("restore {vm} {}", echo_snapshot()),
        format!("hibernate {vm}"),
        format!("resume {vm}"),
    ] {
        home.ok(&line);
    }
    assert_eq!(address_of(&vm), first);

    home.ok(&format!("hibernate {vm}"));
    let mut rival = None;
    eventually("the port is free", || {
        rival = TcpListener::bind(&first).ok();
        rival.is_some()
    });
    let resumed = home.command(&format!("resume {vm}")).output().unwrap();
    let second = address_of(&vm);
    assert_ne!(second, first);
    assert!(String::from_utf8_lossy(&resumed.stderr).contains(&second), "{resumed:?}");
    echoed(&second).unwrap();
}

#[test]
fn commands_that_race_on_a_vm_never_find_its_own_port_in_use() {
    let home = Home::linux();
    let snapshot = echo_snapshot();
    let vm = home.start_one(&format!("clone {snapshot} -p 0:7"));
    let address = address_of(&vm);
    home.ok(&format!("rm -f {vm}"));
    let vm = home.start_one(&format!("clone {snapshot} -p {address}:7"));
    for _ in 0..scaled(4, 40) {
        let lines =
            [format!("hibernate {vm}"), format!("resume {vm}"), format!("restore {vm} {snapshot}")];
        let racers = lines.map(|line| home.command(&line).stderr(Stdio::piped()).spawn().unwrap());
        for output in racers.map(|racer| racer.wait_with_output().unwrap()) {
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() || said.contains("is hibernated"), "{said}");
        }
        home.ok(&format!("resume {vm}"));
        echoed(&address).unwrap();
    }
}

#[test]
fn an_interrupted_clone_leaves_every_vm_with_its_network_or_no_vm() {
    const COUNT: usize = 4;
    let home = Home::linux();
    let open = greeter();
    let snapshot = warm_clone().save();
    let line = format!("clone {snapshot} -n {COUNT} --allow 127.0.0.1:{open}");
    let states = || {
        let all = home.json("ls --json");
        let all = all.as_array().unwrap().iter();
        let ours = all.filter(|vm| vm["snapshot"] == snapshot);
        ours.map(|vm| (vm["name"].as_str().unwrap().to_owned(), vm["state"] == "running"))
            .collect::<Vec<_>>()
    };
    let mut clone = home.command(&line).stdout(Stdio::null()).spawn().unwrap();
    eventually("one runs", || states().iter().any(|(_, is_running)| *is_running));
    signal(&clone, Signal::INT);
    clone.wait().unwrap();

    eventually("there are all or none", || {
        let states = states();
        states.is_empty() || states.iter().filter(|(_, is_running)| *is_running).count() == COUNT
    });
    for (name, _) in states() {
        assert_eq!(Vm { home, name }.sh(&dial(open)), "hello");
    }
}
