//! Random writes, snapshots, forks, rewinds and removals, against plain arrays.

use ramet_probe::expected_sum;

use crate::MODES;
use crate::common::{Home, Vm, scaled};

const PAGES: u64 = 3000;

/// The seed in each page.
type Memory = Vec<u64>;

fn play(seed: u64) {
    let (home, mut random) = (Home::native(), fastrand::Rng::with_seed(seed));
    let mut vms: Vec<(Vm, Memory)> =
        vec![(home.boot_probe("--memory 64M").0, (0..PAGES).map(|_| 0).collect())];
    let mut snapshots: Vec<(String, Memory)> = Vec::new();
    for step in 0..scaled(120, 400) {
        let (at, mode) = (random.usize(..vms.len()), MODES[random.usize(..5).saturating_sub(2)]);
        let chosen = random.choice(0..snapshots.len());
        let (vm, memory) = &mut vms[at];
        match (random.u8(..12), chosen) {
            (0 | 1, _) => snapshots.push((vm.save(), memory.clone())),
            (2, _) => {
                let fork =
                    (home.start_one(&format!("fork {vm} --restore-mode {mode}")), memory.clone());
                vms.push(fork);
            }
            (3, Some(chosen)) => {
                let (snapshot, memory) = &snapshots[chosen];
                vms.push((
                    home.start_one(&format!("clone {snapshot} --restore-mode {mode}")),
                    memory.clone(),
                ));
            }
            (4..=6, Some(chosen)) => {
                let origin = vm.inspect()["snapshot"].take();
                let own = snapshots
                    .iter()
                    .find(|(name, _)| origin == **name)
                    .filter(|_| random.u8(..4) > 0);
                let (snapshot, saved) = own.unwrap_or(&snapshots[chosen]);
                home.ok(&format!("restore {vm} {snapshot}"));
                memory.clone_from(saved);
            }
            (7, Some(chosen)) => {
                _ = home.ok(&format!("snapshot rm {}", snapshots.swap_remove(chosen).0))
            }
            (8, _) => _ = (home.ok(&format!("hibernate {vm}")), home.ok(&format!("resume {vm}"))),
            _ => {}
        }
        if vms.len() > 4 {
            vms.swap_remove(random.usize(..vms.len()));
        }
        let at = at.min(vms.len() - 1);
        let (vm, memory) = &mut vms[at];
        let mut console = vm.console();
        assert_eq!(
            console.sum(0..PAGES).unwrap(),
            expected_sum((0..).zip(memory.iter().copied())),
            "seed {seed}, step {step}"
        );
        for _ in 0..random.u8(..6) {
            let (start, longest, seed) =
                (random.u16(..2300), [3, 700][random.usize(..2)], random.u64(..3));
            let end = start + random.u16(1..longest);
            console.fill(start.into()..end.into(), seed).unwrap();
            memory[start.into()..end.into()].fill(seed);
        }
    }
}

#[test]
fn vms_and_snapshots_agree_with_a_plain_model() {
    (0..scaled(2, 8)).for_each(play);
}
