//! Just enough classic BPF to write a seccomp filter in.
//!
//! The kernel compiles each thread's filter on a clone's clock, in time that grows with its length.
//! Here a call costs one instruction, where seccompiler's own compiler spends five or more.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use seccompiler::sock_filter as Instruction;

pub type Program = Vec<Instruction>;

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;
const X86_64: u32 = 0xc000_003e;

pub const ALLOW: Instruction = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);
pub const REFUSE: Instruction =
    statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned());
const KILL: Instruction = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_KILL_PROCESS);

/// Refuses what no rule decides. Another architecture's calls have other numbers, and are fatal.
pub fn filter(rules: &[Instruction]) -> Program {
    let native = if_any([X86_64], &[&[load(NUMBER)], rules, &[REFUSE]].concat());
    // The kernel tries a new filter on each of its hundreds of calls, to cache the verdicts. That
    // takes longer than most VMs spend in the filter, and it gives up at a load of an argument.
    [&[load(ARGUMENTS), load(ARCHITECTURE)], &native[..], &[KILL]].concat()
}

/// A rule. `then` must end in a verdict.
pub fn if_call(calls: &[i64], then: &[Instruction]) -> Program {
    if_any(calls.iter().map(|call| u32::try_from(*call).expect("a call's number is small")), then)
}

/// Looks at the bits of `mask` in an argument that the kernel takes as 32 bits.
pub fn if_argument(index: u32, mask: i32, values: &[i32], then: &[Instruction]) -> Program {
    let masked =
        [load(ARGUMENTS + 8 * index), statement(BPF_ALU | BPF_AND | BPF_K, mask.cast_unsigned())];
    [masked.into(), if_any(values.iter().map(|value| value.cast_unsigned()), then)].concat()
}

fn if_any(
    values: impl IntoIterator<Item = u32, IntoIter: ExactSizeIterator>,
    then: &[Instruction],
) -> Program {
    let (values, jump) = (values.into_iter(), |by| u8::try_from(by).expect("a filter is short"));
    assert!(values.len() > 0, "with no test, `then` would always run");
    let tests = (0..values.len()).rev().zip(values).map(|(after, value)| Instruction {
        jt: jump(after),
        jf: if after == 0 { jump(then.len()) } else { 0 },
        ..statement(BPF_JMP | BPF_JEQ | BPF_K, value)
    });
    tests.chain(then.iter().cloned()).collect()
}

const fn load(offset: u32) -> Instruction {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

#[expect(clippy::cast_possible_truncation, reason = "libc widens the 16-bit opcodes")]
const fn statement(code: u32, k: u32) -> Instruction {
    Instruction { code: code as u16, jt: 0, jf: 0, k }
}
