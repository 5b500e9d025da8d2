//! The life of a VM, as pure decisions: what may be done in each state, and what to do about a
//! state whose owner has died.

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Name, Result};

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
    /// Its record cannot be read. Its files are kept until it is removed by force.
    Damaged,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Exec, console and the like.
    Connect,
    /// Save, fork, hibernate and pause.
    Capture,
    Resume,
    Stop,
    Start,
}

/// What puts a VM right whose lock was free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recovery {
    /// Remove its VMM, its cgroup and its folder.
    Reclaim,
    /// Kill any VMM, which may never have been armed, and settle in this state.
    Settle(State),
    /// Its VMM was armed long ago, and may have been left paused.
    Resume,
}

impl State {
    pub(crate) fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub(crate) fn is_passing(self) -> bool {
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

    /// Restoring and removing are allowed in every state.
    pub(crate) fn permit(self, action: Action, vm: &Name) -> Result<()> {
        let allowed = match action {
            Action::Connect => self == Self::Running,
            Action::Capture => self.is_live(),
            Action::Resume => self.is_live() || self == Self::Hibernated,
            Action::Stop => self.is_live() || self == Self::Stopped,
            Action::Start => self == Self::Stopped,
        };
        let advice = match self {
            _ if allowed => return Ok(()),
            Self::Paused | Self::Hibernated => format!("; `ramet resume {vm}` brings it back"),
            Self::Stopped => format!("; `ramet start {vm}` boots it from its disk"),
            Self::Quarantined => ": a restore died midway; restore it again, or remove it".into(),
            _ => String::new(),
        };
        Err(Error::new(ErrorKind::WrongState, format_args!("VM {vm} is {self}{advice}")))
    }

    /// Where a VM ends up if the command that holds it in this state fails or dies.
    pub(crate) fn recovery(self, throwaway: bool, vmm_lives: bool) -> Option<Recovery> {
        Some(match (self, vmm_lives) {
            (Self::Creating | Self::Removing, _) => Recovery::Reclaim,
            (Self::Running | Self::Paused, true) | (Self::Damaged, _) => return None,
            (Self::Hibernating, true) => Recovery::Resume,
            _ if throwaway => Recovery::Reclaim,
            (Self::Hibernated | Self::Stopped | Self::Quarantined, false) => return None,
            (Self::Waking | Self::Hibernated, _) => Recovery::Settle(Self::Hibernated),
            (Self::Restoring | Self::Quarantined, _) => Recovery::Settle(Self::Quarantined),
            (
                Self::Running | Self::Paused | Self::Hibernating | Self::Starting | Self::Stopped,
                _,
            ) => Recovery::Settle(Self::Stopped),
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
        for (state, lives) in ALL.into_iter().flat_map(|state| [(state, false), (state, true)]) {
            match state.recovery(false, lives) {
                Some(Recovery::Settle(next)) => assert_eq!(next.recovery(false, false), None),
                Some(Recovery::Resume) => assert!(lives),
                Some(Recovery::Reclaim) => {
                    assert!(matches!(state, Creating | Removing), "it would lose a disk")
                }
                None => assert_eq!(state.is_live(), lives, "{state}"),
            }
        }
    }

    #[test]
    fn a_vmm_that_may_be_unarmed_is_never_kept() {
        for state in [Creating, Waking, Starting, Restoring] {
            assert!(
                !matches!(state.recovery(false, true), None | Some(Recovery::Resume)),
                "{state}"
            );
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
