//! The life of a VM, as pure decisions: what may be done in each state, which state follows, and
//! what to do about a state whose owner has died.

use ramet_core::{Advice, Error, ErrorKind, Name, Result};
use serde::{Deserialize, Serialize};

/// Where a VM is in its life. A state that ends in "ing", other than `Running`, lasts only while a
/// command holds the VM's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Being booted or cloned for the first time.
    Creating,
    /// Its guest runs.
    Running,
    /// It keeps its memory, and uses no CPU.
    Paused,
    /// Its memory is being saved.
    Hibernating,
    /// Its memory is on disk, and it has no process.
    Hibernated,
    /// Coming back from hibernation.
    Waking,
    /// Only its disk is left.
    Stopped,
    /// Booting from its disk.
    Starting,
    /// Being put back to a snapshot.
    Restoring,
    /// A restore died midway. Only another restore, or removal, clears this.
    Quarantined,
    /// Being removed.
    Removing,
    /// Some of its files cannot be read. They are kept until it is removed by force.
    Damaged,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a command wants of a VM. Restoring and removing are allowed in every state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Run commands in it.
    Connect,
    /// Save, fork, hibernate or pause it, or join its console.
    Capture,
    Resume,
    Stop,
    Start,
}

/// Every way in which a VM's state changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transition {
    /// A new VMM runs the guest, with its CPU limit, its network and its ports.
    Launched,
    /// The same VMM has gone back to its snapshot.
    Rewound,
    Pause,
    Resume,
    BeginHibernating,
    Hibernated,
    BeginWaking,
    BeginStarting,
    BeginRestoring,
    BeginRemoving,
    Stopped,
    Quarantined,
}

/// Whether a VM outlasts the command that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lifetime {
    Lasting,
    Throwaway,
}

/// Whether a VM has a VMM process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum VmmIs {
    Alive,
    Gone,
}

/// What puts a VM right whose lock was free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recovery {
    /// Remove its VMM, its cgroup and its folder.
    Remove,
    /// Kill any VMM, which may never have had its CPU limit, and make this transition.
    EndVmm(Transition),
    /// Go back to running, or to paused if it was that before.
    CancelHibernation,
}

impl State {
    /// Whether it has a VMM that takes requests.
    pub(crate) fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    /// Whether it lasts only while a command holds the VM's lock.
    pub(crate) fn is_transient(self) -> bool {
        matches!(
            self,
            Self::Creating
                | Self::Hibernating
                | Self::Waking
                | Self::Starting
                | Self::Restoring
                | Self::Removing
        )
    }

    pub(crate) fn permit(self, action: Action, vm: &Name) -> Result<()> {
        let allowed = match action {
            Action::Connect => self == Self::Running,
            Action::Capture => self.is_live(),
            Action::Resume => self.is_live() || self == Self::Hibernated,
            Action::Stop => self.is_live() || self == Self::Stopped,
            Action::Start => self == Self::Stopped,
        };
        if allowed {
            return Ok(());
        }
        let refusal = Error::new(ErrorKind::WrongState, format_args!("VM {vm} is {self}"));
        Err(match self {
            Self::Paused | Self::Hibernated => refusal.advise(Advice::Resume(vm.to_string())),
            Self::Stopped => refusal.advise(Advice::Start(vm.to_string())),
            Self::Quarantined => {
                refusal.append(": a restore died midway; restore it again, or remove it")
            }
            _ => refusal,
        })
    }

    /// The next state, or nothing if this transition cannot be made from here.
    pub(crate) fn after(self, transition: Transition) -> Option<Self> {
        use State::*;
        Some(match (transition, self) {
            (Transition::Launched, Creating | Waking | Starting | Restoring) => Running,
            (Transition::Rewound, Running | Paused | Restoring) => Running,
            (Transition::Pause, Running | Paused | Hibernating) => Paused,
            (Transition::Resume, Running | Paused | Hibernating) => Running,
            (Transition::BeginHibernating, Running | Paused) => Hibernating,
            (Transition::Hibernated, Hibernating | Waking | Hibernated) => Hibernated,
            (Transition::BeginWaking, Hibernated) => Waking,
            (Transition::BeginStarting, Stopped) => Starting,
            (Transition::BeginRestoring, Running | Paused | Hibernated | Stopped | Quarantined) => {
                Restoring
            }
            (Transition::BeginRemoving, _) => Removing,
            (Transition::Stopped, Running | Paused | Hibernating | Starting | Stopped) => Stopped,
            (Transition::Quarantined, Restoring | Quarantined) => Quarantined,
            _ => return None,
        })
    }

    /// What to do if the command that holds a VM in this state fails or dies.
    pub(crate) fn recovery(self, lifetime: Lifetime, vmm: VmmIs) -> Option<Recovery> {
        use State::*;
        Some(match (self, vmm) {
            (Creating | Removing, _) => Recovery::Remove,
            (Running | Paused, VmmIs::Alive) | (Damaged, _) => return None,
            (Hibernating, VmmIs::Alive) => Recovery::CancelHibernation,
            _ if lifetime == Lifetime::Throwaway => Recovery::Remove,
            (Hibernated | Stopped | Quarantined, VmmIs::Gone) => return None,
            (Waking | Hibernated, _) => Recovery::EndVmm(Transition::Hibernated),
            (Restoring | Quarantined, _) => Recovery::EndVmm(Transition::Quarantined),
            (Running | Paused | Hibernating | Starting | Stopped, _) => {
                Recovery::EndVmm(Transition::Stopped)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::State::*;
    use super::*;

    const ALL: [State; 11] = [
        Creating,
        Running,
        Paused,
        Hibernating,
        Hibernated,
        Waking,
        Stopped,
        Starting,
        Restoring,
        Quarantined,
        Removing,
    ];

    #[test]
    fn one_recovery_is_always_enough() {
        for state in ALL {
            for vmm in [VmmIs::Gone, VmmIs::Alive] {
                match state.recovery(Lifetime::Lasting, vmm) {
                    Some(Recovery::EndVmm(transition)) => {
                        let next = state.after(transition).expect("recovery keeps to the rules");
                        assert_eq!(next.recovery(Lifetime::Lasting, VmmIs::Gone), None);
                    }
                    Some(Recovery::CancelHibernation) => assert_eq!(vmm, VmmIs::Alive),
                    Some(Recovery::Remove) => {
                        assert!(matches!(state, Creating | Removing), "it would lose a disk")
                    }
                    None => assert_eq!(state.is_live(), vmm == VmmIs::Alive, "{state}"),
                }
            }
        }
    }

    #[test]
    fn a_vmm_that_may_be_unarmed_is_never_kept() {
        for state in [Creating, Waking, Starting, Restoring] {
            let recovery = state.recovery(Lifetime::Lasting, VmmIs::Alive);
            assert!(!matches!(recovery, None | Some(Recovery::CancelHibernation)), "{state}");
        }
    }

    #[test]
    fn a_vm_with_no_vmm_runs_again_only_through_a_launch() {
        for state in [Hibernated, Stopped, Quarantined, Removing] {
            for transition in [Transition::Launched, Transition::Rewound, Transition::Resume] {
                assert_eq!(state.after(transition), None, "{state}, {transition:?}");
            }
        }
    }

    #[test]
    fn quarantine_refuses_every_action() {
        for action in
            [Action::Connect, Action::Capture, Action::Resume, Action::Stop, Action::Start]
        {
            assert!(Quarantined.permit(action, &"vm".parse().unwrap()).is_err());
        }
    }
}
