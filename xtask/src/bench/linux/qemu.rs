//! Ramet's stock guest under QEMU, with QEMU's user networking.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ramet_emulator::{Machine, Spec};
use ramet_guest::KernelCache;
use ramet_protocol::control::{Control, Wake};
use ramet_protocol::service::{Exec, Exit, Program, Service};
use ramet_protocol::wire;

use super::bench::Bench;

const LIMIT: Duration = Duration::from_secs(600);

pub struct Qemu(Machine);

impl Qemu {
    pub fn boot(bench: &Bench) -> Result<Self> {
        let stock = KernelCache::new(&bench.cache(), None, &|_| {})?.obtain()?;
        let path = |name| bench.scratch.path().join(name);
        let spec = Spec {
            kernel: stock.kernel(),
            initramfs: path("initramfs"),
            options: String::new(),
            disk: path("disk"),
            console: path("console"),
            cpus: 1,
            memory: 512 << 20,
        };
        std::fs::write(&spec.initramfs, stock.initramfs()?)?;
        ramet_guest::format_disk(&spec.disk, 1 << 30)?;
        let mut arguments =
            vec!["-netdev", "user,id=n", "-device", "virtio-net-pci,netdev=n,romfile="];
        if !bench.emulated {
            arguments.extend(["-accel", "kvm"]);
        }
        let mut machine = Machine::start_with(&spec, &arguments)?;
        let wake = Wake {
            entropy: [0; 32],
            clock: None,
            identity: None,
            defaults: None,
            added_memory: Vec::new(),
            network: true,
        };
        let answer = machine.channel.ask(Control::Wake(Box::new(wake)), LIMIT)?;
        ensure!(matches!(answer, Control::Awake(Ok(_))), "QEMU's guest answered {answer:?}");

        let (layer, (mut ours, theirs)) = (stock.builtin_layer()?, UnixStream::pair()?);
        machine.channel.attach(theirs)?;
        let feeder = std::thread::spawn(move || {
            let tool = Exec {
                argv: vec!["apply-layer".into()],
                program: Program::Tool,
                ..Default::default()
            };
            wire::send(&ours, &Service::Exec(Box::new(tool)))?;
            ours.write_all(&layer).and_then(|()| ours.shutdown(Shutdown::Write))?;
            std::io::copy(&mut ours, &mut std::io::sink())
        });
        while !feeder.is_finished() {
            machine.channel.turn(None, Instant::now() + Duration::from_millis(5))?;
        }
        feeder.join().expect("the feeder does not panic")?;
        Ok(Self(machine))
    }

    /// `line` is split at spaces.
    pub fn run(&mut self, line: &str) -> Result<()> {
        let run = self.0.channel.run(
            Exec { argv: line.split(' ').map(Into::into).collect(), ..Default::default() },
            LIMIT,
        )?;
        ensure!(
            run.exit == Some(Exit::Code(0)),
            "{line}: {}",
            String::from_utf8_lossy(&run.output)
        );
        Ok(())
    }
}
