//! The guest's commands, and their form on the wire: a verb and decimal numbers on one line.
//!
//! Each is answered by one line: `ok` and any numbers, or `err` and a reason.

use core::fmt;

use super::arena::PAGE_LIMIT;
use super::work::Work;

/// A run of arena pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    /// The first page.
    pub first: u64,
    /// The number of pages.
    pub count: u64,
}

/// One request to the guest. The client's methods say what each does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// `ping`
    Ping,
    /// `info`
    Info,
    /// `fill FIRST COUNT SEED`
    Fill(Pages, u64),
    /// `check FIRST COUNT SEED`
    Check(Pages, u64),
    /// `sum FIRST COUNT`
    Sum(Pages),
    /// `poke PAGE SEED`
    Poke(u64, u64),
    /// `peek PAGE`
    Peek(u64),
    /// `work VARIANT [SEED READS WRITES SPAN]`
    Work(Work),
    /// `map PAGE`
    Map(u64),
    /// `window`
    Window,
    /// `timers CYCLES`
    Timers(u64),
    /// `deadline`
    Deadline,
    /// `ticks`
    Ticks,
    /// `scribble FIRST COUNT`
    Scribble(Pages),
    /// `burn`
    Burn,
    /// `count`
    Count,
    /// `sse SEED`
    Sse(u64),
    /// `status`
    Status,
    /// `stop`
    Stop,
    /// `off`
    Off,
}

impl Command {
    /// Reads a line without its end, or says what is wrong with it.
    pub fn parse(line: &[u8]) -> Result<Self, &'static str> {
        let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        let verb = fields.next().unwrap_or_default();
        let mut numbers = [0; 5];
        let mut count = 0;
        for field in fields {
            *numbers.get_mut(count).ok_or("too many numbers")? =
                number(field).ok_or("not a number")?;
            count += 1;
        }
        Ok(match (verb, &numbers[..count]) {
            (b"ping", []) => Self::Ping,
            (b"info", []) => Self::Info,
            (b"fill", &[first, count, seed]) => Self::Fill(pages(first, count)?, seed),
            (b"check", &[first, count, seed]) => Self::Check(pages(first, count)?, seed),
            (b"sum", &[first, count]) => Self::Sum(pages(first, count)?),
            (b"poke", &[page, seed]) => Self::Poke(pages(page, 1)?.first, seed),
            (b"peek", &[page]) => Self::Peek(pages(page, 1)?.first),
            (b"work", &[variant]) => Self::Work(Work { variant, ..Work::default() }),
            (b"work", &[variant, seed, reads, writes, span]) => {
                if writes > reads || reads > pages(0, span)?.count {
                    return Err("work needs writes <= reads <= span");
                }
                Self::Work(Work { variant, seed, reads, writes, span })
            }
            (b"map", &[page]) => Self::Map(pages(page, 1)?.first),
            (b"window", []) => Self::Window,
            (b"timers", &[cycles]) => Self::Timers(cycles),
            (b"deadline", []) => Self::Deadline,
            (b"ticks", []) => Self::Ticks,
            (b"scribble", &[first, count]) => Self::Scribble(pages(first, count)?),
            (b"burn", []) => Self::Burn,
            (b"count", []) => Self::Count,
            (b"sse", &[seed]) => Self::Sse(seed),
            (b"status", []) => Self::Status,
            (b"stop", []) => Self::Stop,
            (b"off", []) => Self::Off,
            _ => return Err("unknown command"),
        })
    }
}

fn number(digits: &[u8]) -> Option<u64> {
    digits.iter().try_fold(0_u64, |value, &digit| {
        value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    })
}

fn pages(first: u64, count: u64) -> Result<Pages, &'static str> {
    match first.checked_add(count) {
        Some(..=PAGE_LIMIT) => Ok(Pages { first, count }),
        _ => Err("page out of range"),
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Ping => f.write_str("ping"),
            Self::Info => f.write_str("info"),
            Self::Fill(Pages { first, count }, seed) => write!(f, "fill {first} {count} {seed}"),
            Self::Check(Pages { first, count }, seed) => write!(f, "check {first} {count} {seed}"),
            Self::Sum(Pages { first, count }) => write!(f, "sum {first} {count}"),
            Self::Poke(page, seed) => write!(f, "poke {page} {seed}"),
            Self::Peek(page) => write!(f, "peek {page}"),
            Self::Work(work) if Work { variant: 0, ..work } == Work::default() => {
                write!(f, "work {}", work.variant)
            }
            Self::Work(Work { variant, seed, reads, writes, span }) => {
                write!(f, "work {variant} {seed} {reads} {writes} {span}")
            }
            Self::Map(page) => write!(f, "map {page}"),
            Self::Window => f.write_str("window"),
            Self::Timers(cycles) => write!(f, "timers {cycles}"),
            Self::Deadline => f.write_str("deadline"),
            Self::Ticks => f.write_str("ticks"),
            Self::Scribble(Pages { first, count }) => write!(f, "scribble {first} {count}"),
            Self::Burn => f.write_str("burn"),
            Self::Count => f.write_str("count"),
            Self::Sse(seed) => write!(f, "sse {seed}"),
            Self::Status => f.write_str("status"),
            Self::Stop => f.write_str("stop"),
            Self::Off => f.write_str("off"),
        }
    }
}
