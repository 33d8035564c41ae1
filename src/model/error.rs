//! Everything that can go wrong, and what to do about it.

use std::time::Duration;

use cudarc::driver::DriverError;

use crate::model::Peer;

/// The result of any call into ferry.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// Where [`Error::ends_exchange`] holds, every later call on that exchange gives the same error,
/// on every rank. A new exchange recovers. Any other error of a dispatch or a combine uses up that
/// call's turn: the exchange lives on if every rank has one there, and otherwise ends.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// An argument or a setting is wrong, or past a limit. Nothing was sent.
    #[error("{0}")]
    Invalid(String),

    /// A call has more tokens than the exchange was set up for. Nothing was sent.
    #[error(
        "{tokens} tokens are more than the {max_tokens} that this exchange was set up for.\n\
         Raise Config::max_tokens on every rank."
    )]
    TooManyTokens { tokens: usize, max_tokens: usize },

    /// A token named an expert that does not exist. The calls completed without that slot.
    #[error(
        "token {token} of rank {rank} has expert id {id}, but ids are 0 to {} or -1 for none.\n\
         The slot was treated as having no expert.",
        .experts - 1
    )]
    BadId {
        rank: usize,
        token: usize,
        id: i64,
        experts: usize,
    },

    /// Two ranks gave different settings at set-up.
    #[error(
        "ranks disagree on {field}: rank 0 has {first} and rank {rank} has {other}.\n\
         Give every rank the same.{peer}"
    )]
    #[non_exhaustive]
    Disagree {
        field: &'static str,
        first: String,
        rank: usize,
        other: String,
        peer: Peer,
    },

    /// Another rank could not set up.
    #[error("rank {rank} could not set up: {message}{peer}")]
    #[non_exhaustive]
    PeerSetup {
        rank: usize,
        message: String,
        peer: Peer,
    },

    /// The ranks could not meet, or hand each other their windows.
    #[error("{0}")]
    Group(String),

    /// A wait reached its deadline.
    #[error(
        "rank {rank} waited {} s in {} for rank {late}, which never {}.{peer}\n{}",
        .waited.as_secs_f64(), .step.call(*.backward), .step.past_tense(), .peer.advice(*.late)
    )]
    #[non_exhaustive]
    Timeout {
        rank: usize,
        late: usize,
        step: Step,
        backward: bool,
        waited: Duration,
        peer: Peer,
    },

    /// Two ranks made different calls at the same point of a track.
    #[error(
        "ranks {rank} and {other} are out of step: {difference}.\n\
         Every rank must make the same calls in the same order on a track.{peer}"
    )]
    #[non_exhaustive]
    Mismatch {
        rank: usize,
        other: usize,
        difference: String,
        peer: Peer,
    },

    /// A call failed on some ranks only, so their calls no longer pair with the others'.
    #[error(
        "rank {rank} refused a call that another rank made, which ends the exchange. \
         That rank's own error says why.{peer}"
    )]
    #[non_exhaustive]
    Refused { rank: usize, peer: Peer },

    /// A rank ended, or dropped its exchange or its group, while others still needed it.
    #[error(
        "rank {rank} has left: it ended, or dropped its exchange or group, before this call.{peer}"
    )]
    #[non_exhaustive]
    Left { rank: usize, peer: Peer },

    /// A tensor of received rows turned out too small, which only the device could see.
    #[error(
        "rank {rank}'s plan has {rows} rows, more than the tensor or lent region given for them.\n\
         Size it by Exchange::counts, or for the worst case by Exchange::max_rows.{peer}"
    )]
    #[non_exhaustive]
    TooSmall {
        rank: usize,
        rows: usize,
        peer: Peer,
    },

    /// A graph was replayed under a placement that gives a rank another number of experts.
    #[error(
        "rank {rank} ran a dispatch that was captured with {before} local experts, but its \
         placement now has {now}.\n\
         Capture graphs anew after an Exchange::set_placement that changes those numbers.{peer}"
    )]
    #[non_exhaustive]
    PlacementChanged {
        rank: usize,
        before: usize,
        now: usize,
        peer: Peer,
    },

    /// A plan was used although the dispatch that made it failed.
    #[error(
        "rank {rank} used a plan whose dispatch had failed. Dispatch again to get a new one.{peer}"
    )]
    #[non_exhaustive]
    NoPlan { rank: usize, peer: Peer },

    /// A combine's [`Signals`](crate::Signals) did not come within the timeout.
    #[error(
        "rank {rank}'s combine waited in vain for signal {signal}: its rows were never finished.\n\
         The experts must run beside the combine, and bring each signal to exactly its value.{peer}"
    )]
    #[non_exhaustive]
    Unfinished {
        rank: usize,
        signal: usize,
        peer: Peer,
    },

    /// A table of copies named what the node does not hold, which only the device could see.
    #[error(
        "the table of copies gives spare slot {slot} of rank {rank} an id that is neither -1 nor an \
         expert of its node.{peer}"
    )]
    #[non_exhaustive]
    BadCopy {
        rank: usize,
        slot: usize,
        peer: Peer,
    },

    /// The others have gone on without this rank: see
    /// [`Config::mask_dead_ranks`](crate::Config::mask_dead_ranks).
    #[error(
        "rank {rank} was masked by rank {by}, and the others have gone on without it.\n\
         It joins them again when every rank calls Exchange::unmask_all.{peer}"
    )]
    #[non_exhaustive]
    Masked { rank: usize, by: usize, peer: Peer },

    /// The network or its library has failed or is missing, although no rank is known to be late.
    #[error("{0}")]
    Network(String),

    /// Memory could not be allocated.
    #[error("could not allocate {bytes} bytes ({:.1} MB) for {what}: out of memory.", *.bytes as f64 / 1e6)]
    OutOfMemory { bytes: usize, what: &'static str },

    /// CUDA was asked for, and the driver, a GPU or the kernels are missing.
    #[error("CUDA is not available: {0}")]
    NoCuda(String),

    /// The CUDA driver reported an error.
    #[error("CUDA failed while {doing}: {source}")]
    Cuda {
        doing: &'static str,
        source: DriverError,
    },
}

impl Error {
    /// The rank that was late or has left: the one to pass to
    /// [`Group::without`](crate::Group::without).
    pub fn missing_rank(&self) -> Option<usize> {
        match *self {
            Self::Timeout { late: rank, .. } | Self::Left { rank, .. } => Some(rank),
            _ => None,
        }
    }

    /// Whether the exchange that gave this error is beyond use.
    pub fn ends_exchange(&self) -> bool {
        matches!(
            self,
            Self::Timeout { .. }
                | Self::Mismatch { .. }
                | Self::Refused { .. }
                | Self::Left { .. }
                | Self::TooSmall { .. }
                | Self::PlacementChanged { .. }
                | Self::NoPlan { .. }
                | Self::Unfinished { .. }
                | Self::BadCopy { .. }
                | Self::Masked { .. }
                | Self::Network(_)
        )
    }

    pub(crate) fn left(rank: usize) -> Self {
        let peer = Peer::default();
        Self::Left { rank, peer }
    }

    pub(crate) fn refused(rank: usize) -> Self {
        let peer = Peer::default();
        Self::Refused { rank, peer }
    }

    pub(crate) fn peer_setup(rank: usize, message: String) -> Self {
        let peer = Peer::default();
        Self::PeerSetup {
            rank,
            message,
            peer,
        }
    }

    /// The error of `rank`, who waited at set-up for `late`.
    pub(crate) fn missed_setup(rank: usize, late: usize, waited: Duration) -> Self {
        Self::Timeout {
            rank,
            late,
            step: Step::Setup,
            backward: false,
            waited,
            peer: Peer::default(),
        }
    }
}

/// The step that a late rank did not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Joining the others at set-up, or in [`Group::all_gather`](crate::Group::all_gather).
    Setup,
    /// The send half of dispatch, or of a plan call.
    Publish,
    /// The receive half of dispatch.
    Gather,
    /// The send half of combine.
    GiveBack,
    /// The receive half of combine.
    Reduce,
}

impl Step {
    pub(super) fn call(self, backward: bool) -> &'static str {
        match self {
            Self::Setup => "set-up",
            // Each call is the other's backward pass.
            Self::Publish | Self::Gather if backward => "the backward pass of combine",
            Self::GiveBack | Self::Reduce if backward => "the backward pass of dispatch",
            Self::Publish | Self::Gather => "dispatch",
            Self::GiveBack | Self::Reduce => "combine",
        }
    }

    fn past_tense(self) -> &'static str {
        match self {
            Self::Setup => "joined",
            Self::Publish => "published",
            Self::Gather => "finished gathering earlier rows",
            Self::GiveBack => "gave back",
            Self::Reduce => "finished reducing earlier rows",
        }
    }
}

/// An [`Error::Invalid`] with the message.
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::model::Error::Invalid(format!($($message)+))
    };
}
pub(crate) use invalid;

/// The system's `error` at set-up.
pub(crate) fn system(doing: &str, error: impl Into<std::io::Error>) -> Error {
    let error = error.into();
    Error::Group(match is_out_of_descriptors(&error) {
        true => format!(
            "the process ran out of file descriptors while {doing}: {error}.\n\
             Raise the limit (ulimit -n), or close some."
        ),
        false => format!("the system failed while {doing}: {error}."),
    })
}

pub(crate) fn is_out_of_descriptors(error: &std::io::Error) -> bool {
    use rustix::io::Errno;
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE)
    )
}

/// Returns [`Error::Invalid`] with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::model::invalid!($($message)+));
        }
    };
}
pub(crate) use require;
