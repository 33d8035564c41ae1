//! Where the messages between nodes lie, and which bytes go when. It runs nothing.

use std::ops::Range;

use super::transport::Transfer;
use crate::abi::{CHUNK, Load, Note, Ptr, ROUNDS, RelayParts, RelayState, Window};
use crate::memory::{self, Allocation};
use crate::window::{Cursor, Offsets, routing_stride};
use crate::{Config, Device, Group, Mode, Result, Topology};

/// What decides the sizes of a call's messages, beside their loads.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub combining: bool,
    /// The call makes a plan, so its letters hold routing.
    pub fresh: bool,
    pub latency: bool,
    pub exact: bool,
    pub gradients: bool,
    pub top_k: usize,
    pub row_bytes: usize,
    pub scale_bytes: usize,
}

/// One track's messages. They are numbered by node, and then by guest.
pub struct Mail {
    pub parts: RelayParts,
    pub fixed: bool,
    /// By message: the rank at its other end.
    partners: Vec<usize>,
    other_nodes: usize,
    window: Window,
    area_bytes: u64,
    bytes: usize,
}

impl Mail {
    /// For buffers at `base`.
    fn new(config: &Config, topology: &Topology, rank: usize, base: u64) -> Self {
        let (relays, guests) = (topology.relays(rank), topology.guests(rank));
        let (tokens, top_k) = (config.max_tokens, config.top_k);
        let (stride, messages) = (routing_stride(tokens, top_k), relays.len() + guests.len());
        let aligned = |bytes: usize| bytes.next_multiple_of(1024);
        let letter = aligned(size_of::<Note>() + 8 * stride);
        let parcel = aligned(tokens * config.dispatch_bytes);
        let gradients = tokens * if config.exact { top_k } else { 1 } * config.combine_bytes;
        let returned = aligned(gradients + 4 * stride);

        let mut cursor = Cursor::new(0, 1024);
        let mut take = |bytes| base + cursor.take(bytes);
        let parts = RelayParts {
            state: Ptr::new(take(size_of::<RelayState>())),
            guests: Ptr::new(take(4 * guests.len())),
            loads: Ptr::new(take(size_of::<Load>() * messages)),
            letters: Ptr::new(take(letter * messages)),
            seals: Ptr::new(take(8 * relays.len())),
            lists: Ptr::new(take(4 * stride * relays.len().max(guests.len()))),
            places: Ptr::new(take(size_of::<Load>() * stride)),
            outgoing: Ptr::new(take((parcel * relays.len()).max(returned * guests.len()))),
            incoming: Ptr::new(take(returned * relays.len())),
            letter_bytes: letter as u64,
            parcel_bytes: parcel as u64,
            return_bytes: returned as u64,
            gradients: gradients as u64,
            guest_count: guests.len() as u32,
            node: topology.node_of(rank) as u32,
            round_rows: 0,
        };
        Self {
            parts,
            fixed: config.fixed_messages,
            other_nodes: relays.len(),
            partners: [relays, guests].concat(),
            window: Window {
                max_tokens: tokens as u32,
                stride: stride as u32,
                ..Window::default()
            },
            area_bytes: 0,
            bytes: cursor.end,
        }
    }

    /// The most that each message can hold.
    pub fn full_loads(&self, shape: Shape) -> Vec<Load> {
        let tokens = self.window.max_tokens;
        let rows = tokens * shape.top_k as u32;
        vec![Load { tokens, rows }; self.partners.len()]
    }

    /// The rows of one message in one round. In throughput mode that is whole chunks.
    pub fn round_rows(&self, shape: Shape) -> usize {
        let tokens = match (self.window.max_tokens, shape.latency) {
            (all, true) => all,
            (all, false) => all.div_ceil(ROUNDS).next_multiple_of(CHUNK),
        };
        tokens as usize * if shape.exact { shape.top_k } else { 1 }
    }

    /// At least one.
    pub fn rounds(&self, shape: Shape, loads: &[Load]) -> usize {
        let most = loads.iter().map(|load| rows_of(shape, load)).max();
        most.unwrap_or(0).div_ceil(self.round_rows(shape)).max(1)
    }

    /// A few bytes along every way that a call uses.
    pub fn greetings(&self) -> Vec<Transfer> {
        let mut transfers = self.letters(Shape::default());
        for (message, &peer) in self.partners.iter().enumerate() {
            transfers.push(self.seal(message, peer));
        }
        transfers
    }

    /// Every call starts with a letter from each home to each of its relays.
    pub fn letters(&self, shape: Shape) -> Vec<Transfer> {
        let routing = if shape.fresh {
            8 * self.window.stride as usize
        } else {
            0
        };
        let letter = |(message, &peer): (usize, &usize)| {
            let address = self.parts.letters.0 + message as u64 * self.parts.letter_bytes;
            let bytes = size_of::<Note>() + routing;
            transfer(message < self.other_nodes, peer, address, bytes)
        };
        self.partners.iter().enumerate().map(letter).collect()
    }

    pub fn round(&self, shape: Shape, loads: &[Load], round: usize) -> Vec<Transfer> {
        let (mut transfers, each) = (Vec::new(), self.round_rows(shape));
        for (message, (&peer, load)) in self.partners.iter().zip(loads).enumerate() {
            let all = rows_of(shape, load);
            let rows = round * each..all.min((round + 1) * each);
            if rows.is_empty() {
                continue;
            }
            let sends = (message < self.other_nodes) != shape.combining;
            let mut add = |start: u64, items: Range<usize>, bytes: usize| {
                let address = start + (items.start * bytes) as u64;
                transfers.extend(
                    (bytes > 0).then(|| transfer(sends, peer, address, items.len() * bytes)),
                );
            };
            let (start, words) = self.addresses(shape, message);
            add(start, rows.clone(), shape.row_bytes);
            if !shape.combining {
                add(words, rows, shape.scale_bytes);
                continue;
            }
            if shape.gradients && rows.end == all {
                add(words, 0..load.tokens as usize, 4 * shape.top_k);
            }
            transfers.push(self.seal(message, peer));
        }
        transfers
    }

    /// Where a message's rows lie, and its scales or gradients.
    fn addresses(&self, shape: Shape, message: usize) -> (u64, u64) {
        let (parts, window) = (&self.parts, &self.window);
        let guest = message
            .checked_sub(self.other_nodes)
            .map(|guest| guest as u64);
        let area = |guest| window.own.0 + (1 + guest) * self.area_bytes;
        let parcel = |start| {
            (
                start,
                start + u64::from(window.max_tokens) * shape.row_bytes as u64,
            )
        };
        match (shape.combining, guest) {
            (false, None) => parcel(parts.outgoing.0 + message as u64 * parts.parcel_bytes),
            (false, Some(guest)) => parcel(area(guest) + window.outbox),
            (true, None) => {
                let start = parts.incoming.0 + message as u64 * parts.return_bytes;
                (start, start + parts.gradients)
            }
            (true, Some(guest)) => (
                parts.outgoing.0 + guest * parts.return_bytes,
                area(guest) + window.gradients,
            ),
        }
    }

    /// A relay that has failed sends stale rows, so its failure word follows them.
    fn seal(&self, message: usize, peer: usize) -> Transfer {
        match message < self.other_nodes {
            true => transfer(false, peer, self.parts.seals.0 + 8 * message as u64, 8),
            false => transfer(true, peer, self.window.own.0 + self.window.failure, 8),
        }
    }
}

fn rows_of(shape: Shape, load: &Load) -> usize {
    (if shape.exact { load.rows } else { load.tokens }) as usize
}

fn transfer(sends: bool, peer: usize, address: u64, bytes: usize) -> Transfer {
    match sends {
        true => Transfer::Send {
            peer,
            address,
            bytes,
        },
        false => Transfer::Receive {
            peer,
            address,
            bytes,
        },
    }
}

pub fn sent_bytes(transfers: &[Transfer]) -> u64 {
    let sent = |transfer: &Transfer| match *transfer {
        Transfer::Send { bytes, .. } => bytes as u64,
        Transfer::Receive { .. } => 0,
    };
    transfers.iter().map(sent).sum()
}

/// The buffers of one track.
pub fn allocate(
    group: &Group,
    device: &Device,
    config: &Config,
    offsets: &Offsets,
    track: usize,
) -> Result<(Allocation, Mail)> {
    let (topology, rank) = (group.topology(), group.rank());
    let bytes = buffer_bytes(config, topology, rank);
    let memory = Allocation::shared(&device.lasting(), bytes, "the buffers between nodes")?;
    let mail = Mail {
        window: offsets.tracks[track],
        area_bytes: offsets.area_bytes,
        ..Mail::new(config, topology, rank, memory.address)
    };
    let guests: Vec<_> = (topology.guests(rank).iter().map(|&rank| rank as u32)).collect();
    // SAFETY: the allocation is new, and has room for each guest. Padding is sent, so it is zeroed.
    unsafe {
        memory::zero(device, memory.address, bytes)?;
        memory::upload(device, mail.parts.guests.0, bytemuck::cast_slice(&guests))?;
    }
    device.synchronize()?;
    Ok((memory, mail))
}

pub fn buffer_bytes(config: &Config, topology: &Topology, rank: usize) -> usize {
    match topology.nodes() {
        1 => 0,
        _ => Mail::new(config, topology, rank, 0).bytes,
    }
}

/// See [`Config::network_bytes`].
pub fn bytes_sent(
    config: &Config,
    topology: &Topology,
    rank: usize,
    crossing: impl Fn(usize, usize) -> [usize; 2],
) -> [u64; 2] {
    let mail = Mail::new(config, topology, rank, 0);
    let dispatch = Shape {
        fresh: true,
        latency: config.mode == Mode::Latency,
        top_k: config.top_k,
        row_bytes: config.dispatch_bytes,
        ..Shape::default()
    };
    let combine = Shape {
        combining: true,
        fresh: false,
        exact: config.exact,
        row_bytes: config.combine_bytes,
        ..dispatch
    };
    let mut loads = mail.full_loads(dispatch);
    if !(dispatch.latency || mail.fixed) {
        for (message, (load, &peer)) in loads.iter_mut().zip(&mail.partners).enumerate() {
            let [tokens, rows] = match message < mail.other_nodes {
                true => crossing(rank, topology.node_of(peer)),
                false => crossing(peer, topology.node_of(rank)),
            };
            load.tokens = tokens.min(load.tokens as usize) as u32;
            load.rows = rows.min(load.rows as usize) as u32;
        }
    }
    [dispatch, combine].map(|shape| {
        let rounds = (0..mail.rounds(shape, &loads)).map(|round| mail.round(shape, &loads, round));
        sent_bytes(&mail.letters(shape)) + rounds.map(|round| sent_bytes(&round)).sum::<u64>()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_letter_of_four_gibibytes_is_counted_whole() {
        let config = Config::new(8, 2, 1).max_tokens(1 << 29);
        let topology = Topology::new(&[0, 1]).unwrap();
        let [dispatch, _] = config.network_bytes(&topology, 0, |_, _| [0, 0]).unwrap();
        assert_eq!(dispatch, (4 << 30) + size_of::<Note>() as u64);
    }
}
