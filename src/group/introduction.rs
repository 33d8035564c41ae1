//! What processes first tell each other: their version of ferry, and where they run.

use std::fs;

use serde::{Deserialize, Serialize};

use super::{Topology, decode, different_calls};
use crate::error::require;
use crate::variables::variable;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
pub struct Introduction {
    /// Comes first in every version, so that any two can tell that they differ.
    pub version: String,
    /// Equal where processes can hand each other memory.
    pub machine: String,
    pub node_id: Option<String>,
}

impl Introduction {
    pub fn new() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            machine: machine(),
            node_id: variable("FERRY_NODE_ID"),
        }
    }
}

/// Windows pass through an abstract socket, which reaches as far as one kernel's network
/// namespace, and only to the same user.
pub fn machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let user = rustix::process::geteuid().as_raw();
    format!("boot {}, {}, user {user}", boot.trim(), network.display())
}

/// Finds the nodes in every rank's introduction, if their versions agree.
pub fn compare(encoded: &[Vec<u8>]) -> Result<Topology> {
    let version = |rank: usize| match postcard::take_from_bytes::<String>(&encoded[rank]) {
        Ok((version, _)) => Ok(version),
        Err(_) => Err(different_calls(0, rank)),
    };
    let mut all = Vec::<Introduction>::new();
    for (rank, bytes) in encoded.iter().enumerate() {
        let (first, other) = (version(0)?, version(rank)?);
        if first != other {
            return Err(Error::Disagree {
                field: "version",
                first,
                rank,
                other,
            });
        }
        all.extend(decode(bytes));
    }
    require!(
        all.len() == encoded.len(),
        "the ranks run different builds of ferry, or made different calls on their all-gather."
    );

    let names: Vec<_> = (all.iter())
        .map(|rank| rank.node_id.as_ref().ok_or(&rank.machine))
        .collect();
    let topology = Topology::new(&names)?;
    for (rank, own) in all.iter().enumerate() {
        let first = topology.neighbours(rank)[0];
        require!(
            own.machine == all[first].machine,
            "ranks {first} and {rank} have the same FERRY_NODE_ID but cannot share memory: \
             one has {} and the other {}.\nGive them different ones, or none.",
            all[first].machine,
            own.machine
        );
    }
    Ok(topology)
}
