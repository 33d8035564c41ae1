//! What carries the bytes between nodes.

/// A library that carries rows between nodes: see [`Config::network`](crate::Config::network).
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Network {
    /// NCCL, for GPUs.
    Nccl,
    /// libfabric, for GPUs and CPUs. It sends only real rows, in either mode.
    Fabric,
}

/// How one rank's bytes reach the other nodes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct TransportInfo {
    /// `nccl` or `fabric`, or `threads` for CPU threads that act as nodes.
    pub name: String,
    /// Such as `IB`, `Socket`, `efa` or `tcp`. NCCL does not tell, so ferry goes by its variables
    /// and the machine's devices.
    pub provider: String,
    /// Whether a GPU's rows pass through host memory on their way.
    pub staged: bool,
}
