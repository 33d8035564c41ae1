//! Plain data: settings, types, layouts, placements and errors, and what host and kernels share.

pub mod abi;
mod config;
mod dtype;
mod error;
mod expert_table;
mod failure;
pub mod header;
mod layout;
mod network;
mod origin;
mod peer;
mod placement;
mod route;
mod status;
mod topology;

pub use abi::{DeadRanks, Mode};
pub use config::{Config, check_row_bytes};
pub use dtype::{Cast, Dtype, Element};
pub use error::{Error, Result, Step};
pub(crate) use error::{invalid, is_out_of_descriptors, require, system};
pub use expert_table::ExpertTable;
pub use failure::{Failure, call_of_step};
pub use layout::{Layout, MAX_ROWS, check_alignment};
pub use network::{Network, TransportInfo};
pub use origin::{Origin, homes_in_turn};
pub use peer::{Peer, Process};
pub use placement::{Placement, check_rank, check_ranks, check_sizes, fingerprint};
pub use route::Route;
pub use status::LiveStatus;
pub use topology::Topology;

/// The most experts that one token may choose.
pub const MAX_TOP_K: usize = 32;
/// The most experts in a layer.
pub const MAX_EXPERTS: usize = 8192;
/// The most experts and spare slots, in all, that can be balanced.
pub const MAX_BALANCED: usize = abi::BALANCED_SLOTS as usize;
/// The most ranks in a group.
pub const MAX_RANKS: usize = 1024;
/// The longest row, in bytes.
pub const MAX_ROW_BYTES: usize = 128 * 1024;
