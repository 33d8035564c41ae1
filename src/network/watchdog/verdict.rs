//! Why a call between nodes does not end, going by what the ranks say of themselves.

use std::sync::atomic::Ordering::Acquire;

use serde::{Deserialize, Serialize};

use super::mask::Mask;
use crate::model::abi::*;
use crate::model::{Failure, LiveStatus, header};

/// One track's [`Status`].
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    pub begun: u64,
    pub landed: u64,
    pub streamed: u64,
    /// The first words of the header of the call that it has begun and its window's shape, unless it
    /// was just writing them. Where those differ, so do the messages that would carry the headers.
    pub header: Option<[u32; 4]>,
    pub withdrawal: u64,
}

/// What a rank says of itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub failure: u64,
    pub tracks: Vec<Progress>,
    pub mask: Mask,
}

impl Progress {
    pub fn read(status: &LiveStatus) -> Self {
        // A rank leaves after its last call has begun, so the withdrawal is read first.
        let withdrawal = status.withdrawal.load(Acquire);
        let (landed, begun) = (status.landed.load(Acquire), status.begun.load(Acquire));
        let words = [
            &status.refusals,
            &status.form,
            &status.shape,
            &status.window_shape,
        ]
        .map(|word| word.load(Acquire));
        let is_whole = words.iter().all(|word| word >> 32 == begun & 0xffff_ffff);
        Self {
            begun,
            landed,
            streamed: status.streamed.load(Acquire),
            header: is_whole.then(|| words.map(|word| word as u32)),
            withdrawal,
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.begun > self.landed
    }

    /// How far it has come. Through a pool a call has two stages: its routing, and its rows.
    pub fn stage(&self) -> u64 {
        2 * self.begun + u64::from(self.streamed == self.begun)
    }

    /// The step that a late rank owes this one.
    pub fn step(&self) -> u32 {
        let [_, form, ..] = self.header.unwrap_or_default();
        let step = match form & CALL_MASK {
            CALL_COMBINE => STEP_GIVE_BACK,
            _ => STEP_PUBLISH,
        };
        step | if form & FORM_BACKWARD == 0 {
            0
        } else {
            STEP_BACKWARD
        }
    }

    /// Why `rank`, which waits at this point, waits in vain for `peer`, if that is certain.
    pub fn conflict(&self, rank: usize, peer: usize, theirs: &Self) -> Option<Failure> {
        if theirs.stage() < self.stage() && theirs.withdrawal == LEFT {
            return Some(Failure::new(FAILED_LEFT, rank, peer));
        }
        let ours @ [refusals, ..] = self.header?;
        // A peer that gives a call up before its rows refuses the next one.
        let owes_rows = self.streamed == self.begun && theirs.streamed < self.begun;
        let mut calls = self.begun..=self.begun + u64::from(owes_rows);
        if calls.any(|call| header::refuses(theirs.withdrawal, call, refusals)) {
            return Some(Failure::new(FAILED_REFUSED, rank, peer));
        }
        let theirs = theirs.header.filter(|_| theirs.begun == self.begun)?;
        Some(Failure::between(
            rank,
            peer,
            header::compare(&ours, &theirs)?,
        ))
    }
}

/// The rank at fault after a roll call, given the stage that each says it is at.
///
/// One that does not answer is dead or stopped. Else the one furthest behind holds up the rest.
pub fn culprit(stage: u64, answers: &[Option<u64>]) -> Option<usize> {
    let (rank, &answer) = (answers.iter().enumerate()).min_by_key(|&(_, answer)| answer)?;
    (answer < Some(stage)).then_some(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_outweighs_being_behind_and_nobody_is_blamed_who_has_begun() {
        let cases = [
            ([Some(5), Some(4), None], Some(2)),
            ([Some(4), Some(3), Some(5)], Some(1)),
            ([Some(5), Some(6), Some(5)], None),
        ];
        for (answers, expected) in cases {
            assert_eq!(culprit(5, &answers), expected);
        }
    }

    #[test]
    fn only_a_peer_that_can_never_finish_this_call_is_a_conflict() {
        let at = |begun: u64, kind: u32, refusals, withdrawal| Progress {
            begun,
            landed: 0,
            streamed: 0,
            header: Some([refusals, kind, 0, 0]),
            withdrawal,
        };
        let cases = [
            (at(4, CALL_COMBINE, 0, 0), None),
            (at(5, CALL_DISPATCH, 1, LEFT), None),
            (at(4, CALL_COMBINE, 0, header::withdrawal(5, 1)), None),
            (at(5, CALL_DISPATCH, 1, header::withdrawal(6, 2)), None),
            (at(4, CALL_COMBINE, 1, LEFT), Some(FAILED_LEFT)),
            (
                at(4, CALL_COMBINE, 1, header::withdrawal(5, 2)),
                Some(FAILED_REFUSED),
            ),
            (at(5, CALL_DISPATCH, 0, 0), Some(FAILED_REFUSED)),
            (at(5, CALL_COMBINE, 1, 0), Some(FAILED_MISMATCH)),
        ];
        for (theirs, expected) in cases {
            let conflict = at(5, CALL_DISPATCH, 1, 0).conflict(0, 1, &theirs);
            assert_eq!(conflict.map(|failure| failure.cause), expected);
        }
    }
}
