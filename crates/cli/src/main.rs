//! The `ramet` command: arguments in, output and an exit code out.

#[cfg(target_os = "linux")]
mod commands;
#[cfg(target_os = "linux")]
mod failure;
#[cfg(target_os = "linux")]
mod feedback;
#[cfg(target_os = "linux")]
mod flags;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod log;
#[cfg(all(test, target_os = "linux"))]
mod manual;
mod output;
#[cfg(target_os = "linux")]
mod roles;
#[cfg(target_os = "linux")]
mod session;
mod size;
#[cfg(target_os = "linux")]
mod terminal;
#[cfg(windows)]
mod windows;
#[cfg(target_os = "linux")]
mod wording;

fn main() -> std::process::ExitCode {
    #[cfg(target_os = "linux")]
    return linux::main();
    #[cfg(windows)]
    return windows::main();
}
