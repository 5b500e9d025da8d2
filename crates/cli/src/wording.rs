//! Says the library's errors in the command line's own terms: its flags and its commands.

use ramet_manager::{Advice, Error, Setting};

/// An error with its causes, each once.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        // The library's error has its causes in its own text.
        if let Some(error) = cause.downcast_ref() {
            parts.push(describe_library_error(error));
            break;
        }
        parts.push(cause.to_string());
    }
    parts.join(": ")
}

pub fn describe_library_error(error: &Error) -> String {
    let text = match error.setting().and_then(flag_for) {
        Some(flag) => format!("{flag} {}", error.message()),
        None => error.to_string(),
    };
    with_advice(text, error.advice())
}

pub fn with_advice(text: String, advice: Option<&Advice>) -> String {
    match advice.and_then(words_for) {
        Some(advice) => format!("{text}; {advice}"),
        None => text,
    }
}

fn flag_for(setting: Setting) -> Option<&'static str> {
    Some(match setting {
        Setting::Cpus => "--cpus",
        Setting::Memory => "--memory",
        Setting::MaxMemory => "--max-memory",
        Setting::Disk => "--disk",
        Setting::CpuWeight => "--cpu-weight",
        Setting::CpuPeriod => "--cpu-period-us",
        Setting::CpuQuota => "--cpu-quota-us",
        Setting::CpuBurst => "--cpu-burst-us",
        Setting::CpuSet => "--cpuset-cpus",
        Setting::Prefault => "--prefault",
        Setting::Strict => "--strict",
        _ => return None,
    })
}

fn words_for(advice: &Advice) -> Option<String> {
    Some(match advice {
        Advice::ListVms => "`ramet ls` lists them".into(),
        Advice::ListSnapshots => "`ramet snapshot ls` lists them".into(),
        Advice::ListImages => "`ramet image ls` lists them".into(),
        Advice::Resume(vm) => format!("`ramet resume {vm}` brings it back"),
        Advice::Start(vm) => format!("`ramet start {vm}` boots it from its disk"),
        Advice::StopOrForce => "stop it first, or pass -f".into(),
        Advice::RemoveByForce(vm) => format!("`ramet rm -f {vm}` removes it"),
        Advice::RenameOrRemove(vm) => format!("choose another name, or `ramet rm -f {vm}`"),
        Advice::RenameOrReplace => "choose another name, or pass --replace".into(),
        Advice::UseConsole => "use `ramet console`".into(),
        Advice::GrantNoNetwork => "leave out --net, --allow and -p".into(),
        Advice::UseEmulatedHost => "to try Ramet here, run `ramet host use emulated`".into(),
        Advice::UseCopyMode => "pass --restore-mode copy".into(),
        Advice::ImportKernel => {
            "install one of Ramet's release packages, which carry a kernel, or run `ramet kernel \
             import FILE` with a bundle or a kernel's .deb"
                .into()
        }
        Advice::ListKernels => "`ramet kernel ls` lists them".into(),
        Advice::PullAsImage => "for an image, use `ramet image pull`".into(),
        _ => return None,
    })
}
