//! A list of allowed system calls, and its compilation into a seccomp filter.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JA, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_W, seccomp_data};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};

/// A longer list is split in two.
const MAX_LINEAR_CALLS: usize = 7;

/// For each call, the conditions of which one must hold. With none, the call is always allowed.
#[derive(Default)]
pub struct AllowList(BTreeMap<i64, Vec<Condition>>);

struct Condition {
    /// Which argument. The kernel takes each of those that are tested here as 32 bits.
    index: u8,
    comparison: SeccompCmpOp,
    value: u64,
}

impl AllowList {
    pub fn allow(&mut self, calls: &[i64]) {
        self.0.extend(calls.iter().map(|&call| (call, Vec::new())));
    }

    pub fn allow_if(&mut self, call: i64, index: u8, comparison: SeccompCmpOp, value: u64) {
        self.0.entry(call).or_default().push(Condition { index, comparison, value });
    }

    pub fn allow_values(&mut self, call: i64, index: u8, values: impl IntoIterator<Item = u64>) {
        for value in values {
            self.allow_if(call, index, SeccompCmpOp::Eq, value);
        }
    }

    /// A filter that raises SIGSYS for every other call.
    ///
    /// To fill its cache, the kernel runs a new filter once for each system call that exists, and
    /// seccompiler's filters try each rule in turn. That would take a tenth of a clone's start. So
    /// a binary search picks one of several short filters. Only those can allow a call, so a mistake
    /// in the search could refuse too much, and never too little.
    pub fn compile(mut self) -> Result<BpfProgram, BackendError> {
        if self.0.len() <= MAX_LINEAR_CALLS {
            return self.compile_linear();
        }
        let middle = *self.0.keys().nth(self.0.len() / 2).expect("the list is long");
        let upper = Self(self.0.split_off(&middle)).compile()?;
        let lower = self.compile()?;
        let search = [
            instruction(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(seccomp_data, nr)),
            sock_filter { jf: 1, ..instruction(BPF_JMP | BPF_JGE | BPF_K, middle) },
            instruction(BPF_JMP | BPF_JA, lower.len()),
        ];
        Ok(search.into_iter().chain(lower).chain(upper).collect())
    }

    fn compile_linear(self) -> Result<BpfProgram, BackendError> {
        let rule = |Condition { index, comparison, value }| {
            let condition =
                SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)?;
            SeccompRule::new(vec![condition])
        };
        let mut rules = BTreeMap::new();
        for (call, conditions) in self.0 {
            rules.insert(call, conditions.into_iter().map(rule).collect::<Result<_, _>>()?);
        }
        SeccompFilter::new(rules, SeccompAction::Trap, SeccompAction::Allow, TargetArch::x86_64)?
            .try_into()
    }
}

fn instruction(code: u32, operand: impl TryInto<u32>) -> sock_filter {
    let k = operand.try_into().ok().expect("offsets and call numbers are small");
    sock_filter { code: code.try_into().expect("a code has 16 bits"), jt: 0, jf: 0, k }
}

#[cfg(test)]
mod tests {
    use libc::{BPF_JEQ, BPF_RET, SECCOMP_RET_ALLOW};

    use super::*;

    const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

    /// Runs a filter that looks at no argument, as the kernel does for its cache.
    fn allows(program: &[sock_filter], architecture: u32, call: u32) -> bool {
        let (mut next, mut accumulator) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[next];
            let branch = |is_true| usize::from(if is_true { jt } else { jf });
            next += 1;
            match u32::from(code) {
                BPF_RET => return k == SECCOMP_RET_ALLOW,
                BPF_ABS => accumulator = [call, architecture][k as usize / 4],
                BPF_JMP => next += k as usize,
                code if code == BPF_JMP | BPF_JEQ => next += branch(accumulator == k),
                code if code == BPF_JMP | BPF_JGE => next += branch(accumulator >= k),
                code => panic!("the kernel's cache gives up at {code:#x}"),
            }
        }
    }

    #[test]
    fn a_filter_allows_exactly_the_calls_on_its_list_and_only_on_x86_64() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 1..80 {
            let calls: Vec<_> = (0..length).map(|_| random.i64(0..500)).collect();
            let mut list = AllowList::default();
            list.allow(&calls);
            let program = list.compile().unwrap();
            for call in (0..512).chain([0x4000_0001, u32::MAX]) {
                assert_eq!(allows(&program, AUDIT_ARCH_X86_64, call), calls.contains(&call.into()));
                assert!(!allows(&program, 0, call));
            }
        }
    }
}
