//! What a check needs of the place where it runs.

use crate::harness::Schedule;
use crate::suite::rig::Rig;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Requirement {
    /// One rank waits for another's later call, so they cannot take turns.
    Together,
    OneNode,
    SeveralNodes,
    Masking,
    /// Exchanges of its own, for something that the network has little part in.
    OwnExchanges,
    /// More ranks than the job has, which only running the check shows.
    MoreRanks,
}

impl Requirement {
    pub fn is_met(self, rig: &Rig) -> bool {
        match self {
            Self::Together => rig.schedule == Schedule::Together,
            Self::OneNode => !rig.spans_nodes(),
            Self::SeveralNodes => rig.spans_nodes(),
            Self::Masking => rig.can_mask(),
            Self::OwnExchanges => !rig.reuses_exchanges(),
            Self::MoreRanks => true,
        }
    }

    /// Completes "it needs".
    pub fn words(self) -> &'static str {
        match self {
            Self::Together => "--schedule together",
            Self::OneNode => "one node",
            Self::SeveralNodes => "several nodes",
            Self::Masking => "one node or libfabric",
            Self::OwnExchanges => "--full",
            Self::MoreRanks => "more ranks",
        }
    }
}
