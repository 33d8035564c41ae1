//! The one place that decides how a call runs. It is pure: facts and a [`Tuning`] give a [`Path`].

mod choose;
mod describe;
mod facts;
mod kernel;
mod packets;
mod sms;
#[cfg(test)]
mod tests;
mod tuning;

use strum::IntoStaticStr;

use crate::model::{DeadRanks, Mode};
pub use choose::{copies, messages, outbox_tokens, rounds};
pub use describe::Choice;
pub use facts::{CallFacts, Gpu, Machine};
pub use kernel::{Kernel, Variants};
pub use packets::{combine_packets, dispatch_packets, packet_offer};
pub use sms::{GpuUser, Sms, share_of_sms};
pub use tuning::{Threshold, Tuning};

/// How one call runs, and why. Every path gives the same bits.
///
/// The names of the choices and their values follow the implementation, and may change with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// A `CALL_` value.
    pub(crate) kind: u32,
    pub(crate) mode: Mode,
    pub(crate) dead_ranks: DeadRanks,
    /// On the caller's stream, and on the side stream.
    pub(crate) sms: (u32, u32),
    /// Whether any rank may be direct.
    pub(crate) has_direct_ranks: bool,
    pub(crate) steps: Chosen<Steps>,
    pub(crate) send: Chosen<Kernel>,
    pub(crate) plan: Chosen<Planning>,
    pub(crate) receive: Chosen<Kernel>,
    pub(crate) copies: Chosen<Copier>,
    /// The chunks of its lead that a dispatch publishes while it counts.
    pub(crate) early_chunks: u32,
    /// The warps that list the jobs of a whole combine, and the arrivals in one of those.
    pub(crate) listers: u32,
    pub(crate) job_arrivals: u32,
    /// The portions of a direct rank's send, and the tokens of one.
    pub(crate) portions: [u32; 2],
    /// They go through shared memory.
    pub(crate) stages: bool,
    /// In latency mode, each of this rank's tokens has two to the power of so many blocks.
    pub(crate) split: u32,
    pub(crate) own_rows: Chosen<OwnRows>,
    pub(crate) flags: Chosen<Flags>,
    pub(crate) messages: Chosen<Messages>,
    /// A kernel starts each transfer.
    pub(crate) posts: bool,
    pub(crate) rounds: Chosen<Rounds>,
    pub(crate) side_stream: Chosen<SideStreamUse>,
}

/// A value, and the reason for it.
pub type Chosen<T> = (T, &'static str);

/// The first variant of each is its default.
macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($variants:tt)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoStaticStr)]
        #[strum(serialize_all = "snake_case")]
        pub enum $name { #[default] $($variants)* }
    )*};
}

choices! {
    /// Whether a call sends while it receives, and by how many chunks or tokens it then leads.
    /// A `Fused` one sends and then receives, in one kernel.
    Steps { Separate, Fused, Overlapped { lead: u32 } }
    /// Where the rows are numbered. `Early` is counted, and placed when the host asks for the counts.
    /// `AtOnce` counts and places in one kernel.
    Planning { Reused, Early, Counted, AtOnce, InGather }
    /// What moves the rows. A GPU without TMA loads and stores them, and casts without sm_90's
    /// instruction.
    Copier { Cpu, Tma, Plain }
    /// Whether a combine reads this rank's own rows from return buffers, or where the caller has them.
    OwnRows { Returned, Kept }
    /// What one flag covers. A packet is 12 bytes of a row, with a flag of their own.
    Flags { Chunk, Token, Call, Packet }
    /// How large the messages between nodes are. `Trimmed` ones have the room of fixed ones, and only
    /// the real rows in them travel.
    Messages { None, Exact, Fixed, Trimmed }
    /// Whether the rows cross in a few rounds after the routing, in one with it, or in as many as it
    /// takes to pass them through the relays' pools.
    Rounds { Several, One, Pooled }
    /// Whether the side stream works beside the caller's, or each waits for the other's steps to end.
    SideStreamUse { Concurrent, InTurn }
}
