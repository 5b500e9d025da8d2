//! What an agent sends: frames on the channel, and the answers inside its streams.

use arbitrary::Arbitrary;
use ramet_protocol::mux::{Mux, Side};
use ramet_protocol::service::{Event, Outcome};
use ramet_protocol::{files, printable, wire};

#[derive(Arbitrary)]
enum Step<'a> {
    Bytes(&'a [u8]),
    /// A body, after the right length.
    Frame(&'a [u8]),
    Open,
    Send {
        stream: u8,
        count: u16,
    },
    Consume {
        stream: u8,
    },
    Close {
        stream: u8,
    },
    Hold,
    Release,
    Drain,
}

pub fn frames(input: &[u8]) {
    let mut mux = Mux::new(Side::Host);
    let mut streams = Vec::from_iter(mux.open());
    for step in crate::steps(input) {
        let id = |stream: u8| streams[usize::from(stream) % streams.len()];
        match step {
            Step::Bytes(bytes) => mux.feed(bytes),
            Step::Frame(body) => {
                let framed = [&u32::try_from(body.len()).unwrap().to_le_bytes(), body].concat();
                read_answers(&framed);
                mux.feed(&framed);
            }
            Step::Open => streams.extend(mux.open()),
            Step::Send { stream, count } => _ = mux.send(id(stream), &vec![0; count.into()]),
            Step::Consume { stream } => mux.consume(id(stream), mux.inbox(id(stream)).len()),
            Step::Close { stream } => mux.close(id(stream)),
            Step::Hold => mux.hold(),
            Step::Release => mux.release(),
            Step::Drain => mux.sent(mux.output().len()),
        }
        if std::iter::from_fn(|| mux.next_notice().transpose()).any(|notice| notice.is_err()) {
            return;
        }
        assert!(mux.output().len() < 1 << 20, "the backlog is unbounded");
    }
}

fn read_answers(message: &[u8]) {
    _ = wire::decode::<files::Answer>(message);
    let complaint = match (wire::decode(message), wire::decode::<Outcome>(message)) {
        (Ok(Some((Event::Ended(exit), _))), _) => exit.message(),
        (_, Ok(Some((Err(why), _)))) => Some(printable(&why)),
        _ => None,
    };
    assert!(!complaint.unwrap_or_default().contains(['\x1b', '\u{9b}']), "an escape got through");
}
