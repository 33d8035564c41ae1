//! The kernels that a path chooses among.

use strum::{EnumIter, IntoStaticStr};

use crate::model::abi::{LATENCY_THREADS, THREADS};

/// Each has this name in `kernels/`, and then a suffix if it has [`Variants`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Kernel {
    #[default]
    MoveCopy,
    MoveCast,
    MoveBytes,
    MoveGradients,
    Count,
    Unpack,
    Place,
    CountAndPlace,
    LatencyDispatch,
    GiveBackCopy,
    GiveBackSum,
    GiveBackInPlace,
    GiveBackSignalled,
    Reduce,
    ReduceGeneral,
    LatencyCombine,
    WholeCombine,
    LatencyWholeCombine,
    RelayOpen,
    RelaySort,
    RelayPack,
    RelayCollect,
    RelayPost,
    RelayLand,
    RoundDispatch,
    SettleAbsent,
    ZeroAbsent,
    Balance,
    MoveCopies,
    Control,
}

pub enum Variants {
    One,
    /// `_tma` and `_plain`.
    ByCopier,
    /// None, and `_bytes` for scales of one byte.
    ByScales,
    /// `_bf16`, `_f16` and `_f32`.
    ByRowType,
}

impl Kernel {
    /// Those of a block.
    pub fn threads(self) -> u32 {
        match self {
            Self::LatencyDispatch | Self::LatencyCombine => LATENCY_THREADS,
            _ => THREADS,
        }
    }

    pub fn variants(self) -> Variants {
        use Kernel::*;
        match self {
            MoveCopy | MoveCast | MoveBytes | GiveBackCopy => Variants::ByCopier,
            LatencyDispatch => Variants::ByScales,
            GiveBackSum | Reduce | ReduceGeneral | LatencyCombine | WholeCombine
            | LatencyWholeCombine | RelayCollect => Variants::ByRowType,
            _ => Variants::One,
        }
    }
}
