//! A reinforcement-learning loop in which every episode starts from the very same machine.
//!
//! The agent is a bandit, which must find the command that tidies a file. One of its choices
//! destroys the file, and the rewind after each episode undoes that as it undoes anything else.
//!
//!     RAMET_BINARY=target/release/ramet cargo run --release --example rewind_loop

use ramet_manager::{Clones, Config, Exec, Name, Ramet, RestoreOptions, Result, Shape};

const ACTIONS: [&str; 4] = ["rm", "sort", "sort -u", "uniq"];
const SET_UP: &str = "printf 'b\\na\\nb\\n' > /words";
const GOAL: &[u8] = b"a\nb\n";

fn main() -> Result<()> {
    println!("learnt: {}", train(&Ramet::open(Config::load()?)?, 20)?);
    Ok(())
}

/// Returns the action with the best mean reward.
pub fn train(ramet: &Ramet, episodes: u32) -> Result<&'static str> {
    let world: Name = format!("world-{}", std::process::id()).parse()?;
    let template = ramet.template("builtin", &Shape::default())?;
    ramet.clone_snapshot(&template, Clones::Named(world.clone()), RestoreOptions::default())?;
    let best = learn(ramet, &world, episodes);
    ramet.remove(&world, true)?;
    let removed = ramet.remove_snapshot(&world);
    best.and_then(|best| removed.map(|()| best))
}

/// The VM and its starting snapshot are both named `world`.
fn learn(ramet: &Ramet, world: &Name, episodes: u32) -> Result<&'static str> {
    let sh = |script: &str| {
        let argv = ["sh", "-c", script].map(Into::into).into();
        ramet.exec(world, Exec { argv, ..Default::default() })?.output()
    };
    sh(SET_UP)?.success()?;
    ramet.save(world, world, false)?;

    // Each action starts with one imaginary win, so that all of them get tried.
    let (mut wins, mut tries) = ([1.0_f64; ACTIONS.len()], [1.0; ACTIONS.len()]);
    let best = |wins: &[f64], tries: &[f64]| {
        let mean = |action: &usize| wins[*action] / tries[*action];
        (0..ACTIONS.len()).min_by(|a, b| mean(b).total_cmp(&mean(a))).unwrap_or(0)
    };
    for episode in 0..episodes {
        // From the second time on this is a rewind: only the pages that changed are put back.
        let vm = ramet.restore(world, world, RestoreOptions::default())?;
        let action = best(&wins, &tries);
        let reward = f64::from(sh(&format!("{} /words", ACTIONS[action]))?.stdout == GOAL);
        (wins[action], tries[action]) = (wins[action] + reward, tries[action] + 1.0);
        let micros = vm.timings_us["total"];
        println!("episode {episode}: {:8} reward {reward}, reset in {micros} µs", ACTIONS[action]);
    }
    Ok(ACTIONS[best(&wins, &tries)])
}
