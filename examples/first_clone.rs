use ramet_manager::{Clones, Config, Exec, Ramet, RestoreOptions, Result, Shape};

fn main() -> Result<()> {
    episodes(&Ramet::open(Config::load()?)?)
}

pub fn episodes(ramet: &Ramet) -> Result<()> {
    let snapshot = ramet.template("builtin", &Shape::default())?;
    let clones = ramet.clone_snapshot(&snapshot, Clones::Count(1), RestoreOptions::default())?;
    let vm = &clones[0].name;
    for _ in 0..3 {
        // This would fail the second time, but for the rewind.
        let mkdir = Exec { argv: vec!["mkdir".into(), "/once".into()], ..Exec::default() };
        ramet.exec(vm, mkdir)?.output()?.success()?;
        ramet.restore(vm, &snapshot, RestoreOptions::default())?;
    }
    ramet.remove(vm, true)
}
