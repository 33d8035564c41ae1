//! A path in words, for callers and the log.

use std::fmt;

use super::*;
use crate::model::abi::{CALL_COMBINE, CALL_PLAN, CALL_REDISPATCH, makes_plan};
use crate::model::header::call_name;

/// One decision of a [`Path`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// What was decided, such as `steps`.
    pub name: &'static str,
    /// How, such as `overlapped`.
    pub value: &'static str,
    /// Why, in a few words.
    pub reason: &'static str,
}

impl Path {
    /// `plan`, `dispatch`, `redispatch` or `combine`.
    pub fn call(&self) -> &'static str {
        call_name(self.kind)
    }

    /// The mode that the call was made in.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The most SMs that the call holds on the caller's stream, if that is a GPU's.
    pub fn sms(&self) -> Option<usize> {
        (self.copies.0 != Copier::Cpu).then_some(self.sms.0 as usize)
    }

    /// The decisions that bear on this call.
    pub fn choices(&self) -> Vec<Choice> {
        fn of(name: &'static str, (value, reason): Chosen<impl Into<&'static str>>) -> Choice {
            let value = value.into();
            Choice {
                name,
                value,
                reason,
            }
        }
        let (on_gpu, combines) = (self.sms().is_some(), self.kind == CALL_COMBINE);
        let on_nodes = self.messages.0 != Messages::None;
        let moves = self.kind != CALL_PLAN;
        let all = [
            (moves, of("steps", self.steps)),
            (moves && on_gpu, of("send", self.send)),
            (!combines, of("plan", self.plan)),
            (moves && on_gpu, of("receive", self.receive)),
            (moves && on_gpu, of("copies", self.copies)),
            (combines, of("own_rows", self.own_rows)),
            (moves, of("flags", self.flags)),
            (moves && on_nodes, of("messages", self.messages)),
            (moves && on_nodes, of("rounds", self.rounds)),
            (on_nodes, of("side_stream", self.side_stream)),
        ];
        that_apply(all).collect()
    }

    /// The value of the choice with this name, if it bears on this call.
    pub fn choice(&self, name: &str) -> Option<&'static str> {
        (self.choices().iter()).find_map(|it| (it.name == name).then_some(it.value))
    }

    /// The kernels that the call launches, in order. In a profile their names may end in the type of
    /// the rows, or in `_tma`, `_plain` or `_bytes`. There are none on the CPU.
    pub fn kernels(&self) -> Vec<&'static str> {
        let combines = self.kind == CALL_COMBINE;
        let masks = self.dead_ranks == DeadRanks::Mask;
        let on_nodes = self.messages.0 != Messages::None;
        let moves = self.kind != CALL_PLAN;
        let (packs, is_pooled) = (
            on_nodes && !combines && moves,
            self.rounds.0 == Rounds::Pooled,
        );
        let all = [
            (on_nodes, Kernel::RelayOpen),
            (on_nodes && combines, Kernel::RelaySort),
            (self.counts(), Kernel::Count),
            (self.sends_first(), self.send.0),
            (on_nodes && !combines, Kernel::RelaySort),
            (packs && !is_pooled, Kernel::RelayPack),
            (on_nodes && combines, Kernel::RelayCollect),
            (self.posts, Kernel::RelayPost),
            (on_nodes, Kernel::RelayLand),
            (masks, Kernel::SettleAbsent),
            (self.places() && self.has_direct_ranks, Kernel::Unpack),
            (self.places(), Kernel::Place),
            (self.plan.0 == Planning::AtOnce, Kernel::CountAndPlace),
            (moves, self.receive.0),
            (packs && is_pooled, Kernel::RelayPack),
            (masks && self.kind == CALL_REDISPATCH, Kernel::ZeroAbsent),
        ];
        let launched = that_apply(all).filter(|_| self.sms().is_some());
        launched.map(Into::into).collect()
    }

    /// Whether this rank counts its own tokens in the send half.
    pub(crate) fn counts(&self) -> bool {
        makes_plan(self.kind)
            && self.send.0 != Kernel::LatencyDispatch
            && self.plan.0 != Planning::AtOnce
    }

    /// Whether its rows go in the send half.
    pub(crate) fn sends_first(&self) -> bool {
        self.kind != CALL_PLAN && self.steps.0 == Steps::Separate
    }

    fn places(&self) -> bool {
        matches!(self.plan.0, Planning::Early | Planning::Counted)
    }
}

fn that_apply<T>(all: impl IntoIterator<Item = (bool, T)>) -> impl Iterator<Item = T> {
    (all.into_iter()).filter_map(|(applies, item)| applies.then_some(item))
}

/// A line for the call, and one for each choice.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {} mode", self.call(), self.mode)?;
        match self.sms() {
            Some(sms) => write!(f, ", on up to {sms} SMs: {}", self.kernels().join(", "))?,
            None => write!(f, ", on the CPU")?,
        }
        if let Steps::Overlapped { lead } = self.steps.0 {
            write!(f, ", with a lead of {lead}")?;
        }
        (self.choices().iter())
            .try_for_each(|it| write!(f, "\n  {}: {} ({})", it.name, it.value, it.reason))
    }
}
