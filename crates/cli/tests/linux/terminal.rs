//! `-t`, from a real terminal.

use std::fs::File;
use std::io::{Read, Write};

use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::common::{Home, signal};
use crate::warm;

#[test]
fn a_terminal_is_resized_passes_ctrl_c_and_is_put_back() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut master = &File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(master).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(master, flags).unwrap();
    let modes = || termios::tcgetattr(&terminal).unwrap().local_modes;
    let resize = |ws_row| {
        termios::tcsetwinsize(
            &terminal,
            Winsize { ws_row, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap()
    };
    let expect = move |text: &str| {
        let (mut screen, mut from) = (Vec::new(), master);
        while !screen.ends_with(text.as_bytes()) {
            from.read_exact(std::slice::from_mut(screen.push_mut(0))).unwrap();
        }
    };
    let start = || {
        let mut run = Home::linux().command(&format!("run -it {} -- sh -c", warm()));
        run.arg(
            "trap 'stty size' WINCH; trap 'exit 7' INT; stty size; while :; do sleep 0.1; done",
        );
        run.stdin(terminal.try_clone().unwrap())
            .stdout(terminal.try_clone().unwrap())
            .spawn()
            .unwrap()
    };
    let before = modes();

    resize(30);
    let mut run = start();
    expect("30 100");
    assert_ne!(modes(), before);
    resize(40);
    signal(&run, Signal::WINCH);
    expect("40 100");
    master.write_all(b"\x03").unwrap();
    assert_eq!((run.wait().unwrap().code(), modes()), (Some(7), before));

    let mut run = start();
    expect("40 100");
    signal(&run, Signal::TERM);
    assert_eq!((run.wait().unwrap().code(), modes()), (Some(143), before));
}
