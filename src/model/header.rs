//! What ranks tell each other of a call, and how they find that they are not making the same one.
//! `kernels/common/header.cuh` is the same for the GPU.

use crate::model::abi::*;

/// A part of [`Header::form`]: where it starts, its bits, and its name in a message.
#[derive(Clone, Copy)]
pub struct Field(u32, u32, &'static str);

pub const LAYOUT: Field = Field(2, 2, "layout");
pub const TOP_K: Field = Field(4, 6, "top-k");
pub const LATENCY: Field = Field(10, 1, "mode");
pub const ROW_TYPE: Field = Field(12, 3, "the type of the rows");

/// Only a dispatch has these.
pub const BYTE_FORMAT: Field = Field(15, 4, "the type of the rows");
pub const CAST: Field = Field(19, 3, "cast");
/// One more than the type, or zero for no scales.
pub const SCALE_TYPE: Field = Field(22, 3, "the type of the scales");

/// Only a combine has these.
pub const WEIGHTED: Field = Field(15, 2, "weighting");
pub const EXACT: Field = Field(17, 1, "exactness");
pub const IN_PLACE: Field = Field(18, 1, "whether they are in place");
pub const GRADIENTS: Field = Field(19, 1, "whether they carry gradients");
pub const LATE: Field = Field(20, 1, "whether their weights come late");

/// Only a call of the kind [`CALL_PLAN`] has this: it is no plan call, but has to do with copies of experts.
pub const COPIES: Field = Field(25, 1, "");
/// Then 0 to balance, 1 to fetch and 2 to sum.
pub const COPY_CALL: Field = Field(15, 2, "");

impl Field {
    pub fn of(self, value: impl Into<u32>) -> u32 {
        let (Self(start, bits, _), value) = (self, value.into());
        debug_assert!(value >> bits == 0);
        value << start
    }

    pub fn read(self, form: u32) -> u32 {
        form >> self.0 & ((1 << self.1) - 1)
    }

    pub fn is_in(self, form: u32) -> bool {
        self.read(form) != 0
    }
}

/// How a peer's header differs from this rank's.
pub enum Difference {
    /// The peer has refused a call that this rank makes.
    TheyRefused,
    WeRefused,
    /// The detail of [`FAILED_MISMATCH`].
    Mismatch(u32),
}

/// Compares the first words of two headers, from the refusals to at least the form.
pub fn compare(ours: &[u32], theirs: &[u32]) -> Option<Difference> {
    let word = (ours.iter().zip(theirs)).position(|(ours, theirs)| ours != theirs)?;
    Some(match word {
        0 if is_more(theirs[0], ours[0]) => Difference::TheyRefused,
        0 => Difference::WeRefused,
        _ => {
            let calls = (theirs[1] & CALL_MASK) << 2 | ours[1] & CALL_MASK;
            Difference::Mismatch((ours[word] ^ theirs[word]) << 6 | (word as u32) << 4 | calls)
        }
    })
}

/// Of a word that ends in a `CALL_` value.
pub fn call_name(word: u32) -> &'static str {
    match word & CALL_MASK {
        CALL_DISPATCH => "dispatch",
        CALL_REDISPATCH => "redispatch",
        CALL_PLAN => "plan",
        _ => "combine",
    }
}

/// The detail of [`FAILED_MISMATCH`] in words.
pub fn describe(detail: u32) -> String {
    let (ours, theirs, kind) = (
        call_name(detail),
        call_name(detail >> 2),
        detail & CALL_MASK,
    );
    let (word, bits) = (detail >> 4 & 3, detail >> 6);
    match word {
        1 if bits & FORM_BACKWARD != 0 => "only one of them is in the backward pass".to_owned(),
        1 if COPIES.is_in(bits) => {
            "only one of them balances, or moves copies of experts".to_owned()
        }
        1 if ours != theirs => format!("the first called {ours} and the second {theirs}"),
        1 if kind == CALL_PLAN && COPY_CALL.is_in(bits) => {
            "they differ in whether they balance, fetch copies or sum them".to_owned()
        }
        1 => {
            let own: &[_] = match kind {
                CALL_COMBINE => &[WEIGHTED, EXACT, IN_PLACE, GRADIENTS, LATE],
                _ => &[BYTE_FORMAT, CAST, SCALE_TYPE],
            };
            let fields = [LAYOUT, TOP_K, LATENCY, ROW_TYPE].iter().chain(own);
            let mut names: Vec<_> = (fields.filter(|field| field.is_in(bits)))
                .map(|field| field.2)
                .collect();
            names.dedup();
            format!("their {ours} calls differ in {}", names.join(" and "))
        }
        2 if kind == CALL_PLAN => {
            "they differ in their spare slots, in how they balance, in the table of copies or in the \
             bytes of an expert"
                .to_owned()
        }
        2 => format!("their {ours} calls differ in the bytes of a row or of its scales"),
        _ if makes_plan(kind) => {
            "their placements differ, or the shapes of their windows".to_owned()
        }
        _ => format!(
            "their {ours} calls use plans of different dispatches, or windows of different shapes"
        ),
    }
}

/// The word of [`SharedParts::withdrawals`] for a rank that has so many refusals before the call
/// `epoch`.
pub fn withdrawal(epoch: u64, refusals: u32) -> u64 {
    (epoch & 0x7fff_ffff) << 32 | u64::from(refusals)
}

/// Whether a peer with this word has refused the call that comes at `epoch` after `refusals`.
pub fn refuses(word: u64, epoch: u64, refusals: u32) -> bool {
    word >> 32 == epoch & 0x7fff_ffff && is_more(word as u32, refusals)
}

/// The counts wrap around.
fn is_more(refusals: u32, than: u32) -> bool {
    refusals.wrapping_sub(than).cast_signed() > 0
}
