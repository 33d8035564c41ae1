//! Where the messages between nodes lie, and which bytes a swap has. It runs nothing.

use std::ops::Range;

use super::transport::Transfer;
use crate::model::Topology;
use crate::model::abi::{CHUNK, MessageHead, RelayParts, Swap};
use crate::path::Messages;
use crate::window::{Cursor, Extent};

/// One track's messages, which lie in the same places in every shape.
pub struct MessageLayout {
    pub parts: RelayParts,
    /// By message: the rank at its other end.
    partners: Vec<usize>,
    other_nodes: usize,
    /// Of what only this rank's steps use.
    pub private_bytes: usize,
    /// The addresses of all that travels.
    pub buffers: Range<u64>,
}

impl MessageLayout {
    /// With each of the two at its address.
    pub fn new(
        topology: &Topology,
        rank: usize,
        extent: Extent,
        [private, buffers]: [u64; 2],
    ) -> Self {
        let (relays, relayed) = (topology.relays(rank), topology.relayed(rank));
        let (messages, each_way) = (
            relays.len() + relayed.len(),
            relays.len().max(relayed.len()),
        );
        let routing = size_of::<MessageHead>() + 8 * extent.entries;
        let [routing, message] =
            [routing, extent.message].map(|bytes| bytes.next_multiple_of(1024));
        let (mut own, mut travelling) = (Cursor::new(private, 1024), Cursor::new(buffers, 1024));
        let parts = RelayParts {
            state: own.array(1),
            relayed: own.array(relayed.len()),
            sizes: own.array((extent.tokens.div_ceil(CHUNK as usize) + 1) * messages),
            lists: own.array(extent.entries * messages),
            places: own.array(extent.entries),
            routing: travelling.array(routing * messages),
            outgoing: travelling.array(message * each_way),
            incoming: travelling.array(message * each_way),
            routing_bytes: routing as u64,
            message_bytes: message as u64,
            relayed_count: relayed.len() as u32,
            node: topology.node_of(rank) as u32,
            ..RelayParts::default()
        };
        Self {
            parts,
            other_nodes: relays.len(),
            partners: [relays, relayed].concat(),
            private_bytes: own.end,
            buffers: buffers..buffers + travelling.end as u64,
        }
    }

    pub fn partners(&self) -> &[usize] {
        &self.partners
    }

    /// A few bytes along every way that a call uses.
    pub fn warm_up(&self) -> Vec<Transfer> {
        let mut swap = Swap {
            routing_bytes: 8,
            rows: 1,
            combining: 1,
            ..Swap::default()
        };
        swap.rounds.rows_at = 8;
        self.transfers(&swap, Messages::Fixed, &[])
    }

    /// Unless the messages are fixed, each holds so many `rows` of the swap's round.
    pub fn transfers(&self, swap: &Swap, messages: Messages, rows: &[u32]) -> Vec<Transfer> {
        let (parts, mut transfers) = (&self.parts, Vec::new());
        let bytes_of = |rows: u32| match rows.min(swap.rows) {
            0 => 0,
            rows => swap.rounds.rows_at + u64::from(rows) * swap.rounds.row_stride,
        };
        let mut add = |sends, peer, address, bytes: u64, filled: u64| {
            let (bytes, filled) = (bytes as usize, filled as usize);
            transfers.extend((bytes > 0).then_some(Transfer {
                sends,
                peer,
                address,
                bytes,
                filled,
            }));
        };
        // Two ranks may be each other's relays, and must list what they swap in one order.
        for (message, &peer) in self.partners.iter().enumerate() {
            let (start, bytes) = (
                parts.routing.0 + message as u64 * parts.routing_bytes,
                swap.routing_bytes,
            );
            add(message < self.other_nodes, peer, start, bytes, bytes);
        }
        for (message, &peer) in self.partners.iter().enumerate() {
            let source = message.checked_sub(self.other_nodes);
            let sends = source.is_none() != (swap.combining != 0);
            let buffers = if sends {
                parts.outgoing
            } else {
                parts.incoming
            };
            let start = buffers.0 + source.unwrap_or(message) as u64 * parts.message_bytes;
            let filled = bytes_of(rows.get(message).copied().unwrap_or(swap.rows));
            let room = if messages == Messages::Exact {
                filled
            } else {
                bytes_of(swap.rows)
            };
            add(sends, peer, start + swap.round_at, room, filled);
        }
        transfers
    }
}

pub fn sent_bytes(transfers: &[Transfer]) -> u64 {
    let sends = transfers.iter().filter(|it| it.sends);
    sends.map(|it| it.filled as u64).sum()
}

/// What the messages of one track take.
pub fn buffer_bytes(topology: &Topology, rank: usize, extent: Extent) -> usize {
    if topology.nodes() == 1 {
        return 0;
    }
    let layout = MessageLayout::new(topology, rank, extent, [0; 2]);
    layout.private_bytes + layout.buffers.end as usize
}
