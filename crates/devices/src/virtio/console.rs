//! The channel to the agent: a console device with one named port.

use std::collections::VecDeque;
use std::io::{Read, Write};

use ramet_memory::DeviceAccess;
use serde::{Deserialize, Serialize};

use super::device::Device;
use super::queue::{Broken, Queue};
use crate::bus::Notifier;

const FEATURE_MULTIPORT: u64 = 1 << 1;
const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const CONTROL_TO_GUEST: usize = 2;
const CONTROL_FROM_GUEST: usize = 3;
const DATA_QUEUE_SIZE: u16 = 64;
/// Twice the largest buffer that Linux sends.
const MAX_BUFFER: usize = 64 << 10;

const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;
const PORT_NAME: u16 = 7;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// Control events that wait for a buffer.
    events: VecDeque<u16>,
    /// The driver drops input to a port that nobody has open.
    open: bool,
}

pub struct Console {
    state: State,
    notifier: Notifier,
}

impl Console {
    pub fn new(notifier: Notifier) -> Self {
        Self { state: State::default(), notifier }
    }

    /// Gives the guest as much of `bytes` as it has room for, and returns how much that was.
    pub fn send(&mut self, queues: &mut [Queue], bytes: &[u8]) -> Result<usize, Broken> {
        let queue = &mut queues[TO_GUEST];
        let mut sent = 0;
        while self.state.open && sent < bytes.len() {
            let served = queue.serve_one(|request| {
                // An empty buffer would let a guest keep us here.
                let count = request.writer()?.write(&bytes[sent..])?;
                sent += count;
                if count == 0 {
                    return Err(Broken::new("a receive buffer is empty"));
                }
                Ok(count)
            })?;
            if !served {
                break;
            }
            if sent == bytes.len() {
                queue.quiet()?;
            }
        }
        Ok(sent)
    }

    /// What the guest has written.
    pub fn receive(&mut self, queues: &mut [Queue]) -> Result<Vec<u8>, Broken> {
        let queue = &mut queues[FROM_GUEST];
        let mut bytes = Vec::new();
        let count = queue.serve_all(|request| {
            let mut reader = request.reader()?;
            if reader.available_bytes() > MAX_BUFFER {
                return Err(Broken::new("a transmit buffer is too large"));
            }
            reader.read_to_end(&mut bytes)?;
            Ok(0)
        })?;
        // The driver takes used buffers back whenever it writes, and waits for word of them only
        // once the queue is full. An interrupt for each would cost the guest three exits.
        queue.needs_interrupt &= count >= DATA_QUEUE_SIZE / 2;
        Ok(bytes)
    }

    fn exchange_control(&mut self, queues: &mut [Queue]) -> Result<(), Broken> {
        let State { events, open } = &mut self.state;
        queues[CONTROL_FROM_GUEST].serve_all(|request| {
            let mut reader = request.reader()?;
            let (_port, event, value): (u32, u16, u16) =
                (reader.read_obj()?, reader.read_obj()?, reader.read_obj()?);
            match event {
                DEVICE_READY => *events = [PORT_ADD].into(),
                PORT_READY => *events = [PORT_NAME, PORT_OPEN].into(),
                PORT_OPEN => *open = value == 1,
                _ => {}
            }
            Ok(0)
        })?;
        while let Some(&event) = events.front() {
            let name = if event == PORT_NAME { ramet_protocol::PORT_NAME } else { "" };
            let port = 0u32.to_le_bytes();
            let value = 1u16.to_le_bytes();
            let message = [&port[..], &event.to_le_bytes(), &value, name.as_bytes()].concat();
            if !queues[CONTROL_TO_GUEST]
                .serve_one(|request| Ok(request.writer()?.write(&message)?))?
            {
                break;
            }
            events.pop_front();
        }
        Ok(())
    }
}

impl Device for Console {
    const NAME: &'static str = "virtio-console";
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
    const FEATURES: u64 = FEATURE_MULTIPORT;
    const QUEUE_SIZES: &'static [u16] = &[DATA_QUEUE_SIZE, DATA_QUEUE_SIZE, 8, 8];
    const ACCESS: DeviceAccess = DeviceAccess::ThroughVmm;
    type State = State;

    fn config(&self) -> Vec<u8> {
        let columns_and_rows = 0u32;
        let ports = 1;
        [columns_and_rows, ports].map(u32::to_le_bytes).concat()
    }

    fn notify(&mut self, index: usize, queues: &mut [Queue]) -> Result<(), Broken> {
        if index >= CONTROL_TO_GUEST {
            self.exchange_control(queues)?;
        }
        (self.notifier)();
        Ok(())
    }

    fn save(&self) -> State {
        self.state.clone()
    }

    fn load(&mut self, state: State) {
        self.state = state;
    }
}
