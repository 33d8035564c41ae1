//! What joins a job's ranks: the memory of their windows, and the transport between nodes.

use std::fmt;

use anyhow::Result;
use ferry_ep::{Exchange, Network, TransportInfo, WindowKind};
use serde::{Deserialize, Serialize};

use super::Rank;

/// [`Network`] as a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkFlag {
    /// NCCL, for GPUs
    Nccl,
    /// libfabric, for GPUs and CPUs; FI_PROVIDER chooses its provider
    Fabric,
}

impl From<NetworkFlag> for Network {
    fn from(flag: NetworkFlag) -> Self {
        match flag {
            NetworkFlag::Nccl => Self::Nccl,
            NetworkFlag::Fabric => Self::Fabric,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Windows {
    Device,
    Fabric,
    #[default]
    Host,
}

/// The slowest that any rank has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Links {
    windows: Windows,
    pub transport: Option<TransportInfo>,
}

impl Links {
    /// Every rank must call this, and all get the same answer.
    pub fn of(rank: &Rank, exchange: &Exchange) -> Result<Self> {
        let own = Self {
            windows: match exchange.window_kind() {
                WindowKind::Host => Windows::Host,
                WindowKind::Fabric => Windows::Fabric,
                _ => Windows::Device,
            },
            transport: exchange.transport().cloned(),
        };
        rank.barrier()?;
        let all = rank.all_gather(&serde_json::to_vec(&own)?)?;
        let all = all.iter().map(|bytes| serde_json::from_slice(bytes));
        let all = all.collect::<Result<Vec<Self>, _>>()?;
        let transports = all.iter().filter_map(|it| it.transport.clone());
        Ok(Self {
            windows: all.iter().map(|it| it.windows).fold(own.windows, Ord::max),
            transport: transports.min_by_key(|it| !it.staged),
        })
    }
}

impl fmt::Display for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.windows {
            Windows::Device => "device memory",
            Windows::Fabric => "device memory, mapped across hosts",
            Windows::Host => "host memory",
        })?;
        let Some(TransportInfo {
            name,
            provider,
            staged,
            ..
        }) = &self.transport
        else {
            return Ok(());
        };
        let staged = if *staged { ", staged" } else { "" };
        write!(f, "; between nodes {name} ({provider}{staged})")
    }
}
