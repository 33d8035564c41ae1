//! Sends and receives, made of writes that may land in any order.
//!
//! A receiver writes its sender a credit, which says where the bytes go. The sender then writes those
//! that are filled, even if none is. Each write's completion says whose it is, what it is, and its number between the two.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::{Error, MAX_RANKS, Result};
use crate::network::transport::Transfer;

/// The credits, and the buffers between nodes.
pub const REGIONS: usize = 2;
/// No swap has more receives from one peer, and the next begins only when they have ended.
const RING: u32 = 16;
/// A credit is a region, an offset and a number of bytes.
const WORDS: usize = 3;

/// A card's share of a transfer is a multiple of this.
const SHARE_ALIGN: usize = 16;

const NUMBER_BITS: u32 = 20;
const NUMBERS: u32 = (1 << NUMBER_BITS) - 1;
const IS_CREDIT: u32 = 1 << 31;
const _: () = assert!(MAX_RANKS <= 1 << (31 - NUMBER_BITS));

#[derive(Clone, Copy)]
pub struct Place {
    pub region: usize,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub struct Write {
    pub peer: usize,
    pub from: Place,
    pub to: Place,
    pub bytes: usize,
    /// The peer learns only of a write that has data.
    pub data: Option<u32>,
}

impl Write {
    fn parts(self, data_apart: bool) -> impl Iterator<Item = Self> {
        let first = (data_apart && self.bytes > 0).then_some(Self { data: None, ..self });
        let bytes = if data_apart { 0 } else { self.bytes };
        first.into_iter().chain([Self { bytes, ..self }])
    }
}

pub enum Event {
    /// One of this rank's writes to this peer no longer needs its bytes.
    Written(usize),
    /// One has failed.
    Lost(Error),
    /// A peer's write with this data has landed.
    Landed(u32),
}

pub trait Wire {
    /// Whether no write may have both bytes and data. Those to one peer then land in order.
    fn needs_data_apart(&self) -> bool;
    /// Starts a write, unless the wire is full.
    ///
    /// # Safety
    /// The bytes must lie within their region, and not change until the write has ended.
    unsafe fn write(&mut self, write: &Write) -> Result<bool>;
    fn poll(&mut self) -> Result<Option<Event>>;
}

#[derive(Clone, Copy, Default)]
struct Peer {
    /// The numbers of the next credit to give, and of the next to use.
    given: u32,
    used: u32,
    /// By place in the ring, the credits that have come.
    held: u32,
    /// The writes to it that the present swap waits for.
    under_way: usize,
}

pub struct Credits {
    rank: usize,
    /// By peer: a ring of its credits, and one of those that go to it.
    rings: Box<[AtomicU64]>,
    regions: [Range<u64>; REGIONS],
    peers: Vec<Peer>,
    /// What the present swap has yet to do.
    sends: VecDeque<(Transfer, Place)>,
    writes: VecDeque<Write>,
    awaited: HashSet<u32>,
    /// Which of how many cards it is for. Each has a credit for every transfer, and writes its share.
    pub card: [usize; 2],
    /// A write that fails is then one that never ends, until its peer is given up.
    masks: bool,
}

impl Credits {
    pub fn new(rank: usize, ranks: usize, buffers: Range<u64>, masks: bool) -> Self {
        let words = 2 * ranks * RING as usize * WORDS;
        let rings = Box::from_iter((0..words).map(|_| AtomicU64::new(0)));
        let start = rings.as_ptr().expose_provenance() as u64;
        Self {
            rank,
            rings,
            regions: [start..start + 8 * words as u64, buffers],
            peers: vec![Peer::default(); ranks],
            sends: VecDeque::new(),
            writes: VecDeque::new(),
            awaited: HashSet::new(),
            card: [0, 1],
            masks,
        }
    }

    pub fn regions(&self) -> &[Range<u64>; REGIONS] {
        &self.regions
    }

    pub fn is_idle(&self) -> bool {
        self.sends.len() + self.writes.len() + self.awaited.len() == 0
            && self.peers.iter().all(|peer| peer.under_way == 0)
    }

    /// The present swap goes without this peer, as all later ones must.
    pub fn give_up(&mut self, peer: usize) {
        self.sends.retain(|(send, _)| send.peer != peer);
        self.writes.retain(|write| write.peer != peer);
        self.awaited
            .retain(|data| (data >> NUMBER_BITS) as usize != peer);
        self.peers[peer].under_way = 0;
    }

    /// Begins a swap, once it is idle.
    pub fn begin(&mut self, transfers: &[Transfer]) -> Result<()> {
        for transfer in transfers {
            let (peer, place) = (transfer.peer, self.place_of(transfer)?);
            if transfer.sends {
                self.sends.push_back((*transfer, place));
                continue;
            }
            let number = self.peers[peer].given;
            self.peers[peer].given = (number + 1) & NUMBERS;
            let (from, to) = (
                word_of(peer, true, number),
                word_of(self.rank, false, number),
            );
            let credit = [place.region as u64, place.offset, transfer.bytes as u64];
            (self.rings[from..].iter().zip(credit))
                .for_each(|(word, value)| word.store(value, Relaxed));
            let [from, to] = [from, to].map(|word| Place {
                region: 0,
                offset: 8 * word as u64,
            });
            let data = Some(IS_CREDIT | data_of(self.rank, number));
            self.writes.push_back(Write {
                peer,
                from,
                to,
                bytes: 8 * WORDS,
                data,
            });
            self.awaited.insert(data_of(peer, number));
        }
        Ok(())
    }

    /// Does what can be done now, and says whether that was anything.
    ///
    /// # Safety
    /// The memory of the swap's transfers must be the wire's to use.
    pub unsafe fn advance(&mut self, wire: &mut impl Wire) -> Result<bool> {
        let mut has_moved = false;
        while let Some(event) = wire.poll()? {
            has_moved = true;
            match event {
                Event::Written(peer) => {
                    let Peer { under_way, .. } = &mut self.peers[peer];
                    *under_way = under_way.saturating_sub(1);
                }
                Event::Lost(_) if self.masks => {}
                Event::Lost(error) => return Err(error),
                Event::Landed(data) if data & IS_CREDIT == 0 => drop(self.awaited.remove(&data)),
                Event::Landed(data) => self.hold(data & !IS_CREDIT),
            }
        }
        self.use_credits();
        // One peer that is yet to connect must not hold up the others.
        for _ in 0..self.writes.len() {
            let write = self.writes.pop_front().expect("there are so many");
            // A retry begins with the bytes again: the data alone might take a new connection.
            for part in write.parts(wire.needs_data_apart()) {
                // SAFETY: the caller's promise, and a credit stays until its swap has ended.
                let has_failed = match unsafe { wire.write(&part) } {
                    Ok(false) => {
                        self.writes.push_back(write);
                        break;
                    }
                    Err(error) if !self.masks => return Err(error),
                    started => started.is_err(),
                };
                self.peers[write.peer].under_way += 1;
                has_moved = true;
                if has_failed {
                    break;
                }
            }
        }
        Ok(has_moved)
    }

    /// It drops a credit that no peer can have given.
    fn hold(&mut self, data: u32) {
        if let Some(peer) = self.peers.get_mut((data >> NUMBER_BITS) as usize)
            && data.wrapping_sub(peer.used) & NUMBERS < RING
        {
            peer.held |= 1 << (data % RING);
        }
    }

    /// A peer's credits serve its sends in order. As on any network, one of another size serves none.
    fn use_credits(&mut self) {
        let mut waiting = HashSet::new();
        self.sends.retain(
            |&(
                Transfer {
                    peer,
                    bytes,
                    filled,
                    ..
                },
                from,
            )| {
                let Peer { used, held, .. } = &mut self.peers[peer];
                let (first, bit) = (word_of(peer, false, *used), 1 << (*used % RING));
                let credit = || std::array::from_fn(|word| self.rings[first + word].load(Relaxed));
                let given = (*held & bit != 0 && !waiting.contains(&peer)).then(credit);
                let fits = |&[region, _, size]: &[u64; WORDS]| {
                    (1..REGIONS as u64).contains(&region) && size == bytes as u64
                };
                let Some([region, offset, _]) = given.filter(fits) else {
                    waiting.insert(peer);
                    return true;
                };
                let [card, cards] = self.card;
                let [start, end] = [card, card + 1].map(|card| {
                    filled.min(card * filled.div_ceil(cards).next_multiple_of(SHARE_ALIGN))
                });
                let [from, to] = [
                    from,
                    Place {
                        region: region as usize,
                        offset,
                    },
                ]
                .map(|place| Place {
                    offset: place.offset + if start < end { start as u64 } else { 0 },
                    ..place
                });
                let (bytes, data) = (end - start, Some(data_of(self.rank, *used)));
                self.writes.push_back(Write {
                    peer,
                    from,
                    to,
                    bytes,
                    data,
                });
                (*used, *held) = ((*used + 1) & NUMBERS, *held & !bit);
                false
            },
        );
    }

    fn place_of(&self, &Transfer { address, bytes, .. }: &Transfer) -> Result<Place> {
        let holds =
            |region: &Range<u64>| region.start <= address && address + bytes as u64 <= region.end;
        let region = (self.regions.iter().position(holds)).ok_or_else(|| {
            Error::Network("a message lies outside the registered memory.".to_owned())
        })?;
        Ok(Place {
            region,
            offset: address - self.regions[region].start,
        })
    }
}

fn word_of(peer: usize, goes_there: bool, number: u32) -> usize {
    ((2 * peer + usize::from(goes_there)) * RING as usize + (number % RING) as usize) * WORDS
}

fn data_of(writer: usize, number: u32) -> u32 {
    (writer as u32) << NUMBER_BITS | number
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::abi::Ptr;

    const RANKS: usize = 3;
    const BYTES: usize = 64;

    /// All ranks' wires. It lands writes and gives completions in an order of its own, and is often full.
    struct Shuffler {
        rank: usize,
        state: u64,
        regions: Vec<[Range<u64>; REGIONS]>,
        flying: Vec<(usize, Write)>,
        events: [Vec<Event>; RANKS],
        /// It then lands the writes in order.
        needs_data_apart: bool,
    }

    impl Shuffler {
        fn below(&mut self, end: usize) -> usize {
            self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (self.state >> 33) as usize % end
        }
    }

    impl Wire for Shuffler {
        fn needs_data_apart(&self) -> bool {
            self.needs_data_apart
        }

        unsafe fn write(&mut self, write: &Write) -> Result<bool> {
            assert!(!self.needs_data_apart || write.bytes == 0 || write.data.is_none());
            let has_room = self.below(3) > 0;
            self.flying.extend(has_room.then_some((self.rank, *write)));
            Ok(has_room)
        }

        fn poll(&mut self) -> Result<Option<Event>> {
            let index = self.below(2 * self.flying.len() + 1);
            if index < self.flying.len() {
                let (writer, write) =
                    self.flying
                        .remove(if self.needs_data_apart { 0 } else { index });
                let at = |rank: usize, place: Place| {
                    Ptr::<u8>::new(self.regions[rank][place.region].start + place.offset).at(0)
                };
                // SAFETY: the test's memory outlives its swaps.
                unsafe { at(write.peer, write.to).copy_from(at(writer, write.from), write.bytes) };
                self.events[writer].push(Event::Written(write.peer));
                self.events[write.peer].extend(write.data.map(Event::Landed));
            }
            let count = self.events[self.rank].len();
            let index = self.below(2 * count + 1);
            Ok((index < count).then(|| self.events[self.rank].swap_remove(index)))
        }
    }

    /// Each rank has what it sends and then what it receives, three messages for each peer.
    fn set_up(first_number: u32) -> (Vec<Vec<u8>>, Vec<Credits>, Shuffler) {
        let mut memory = vec![vec![0u8; 2 * 3 * RANKS * BYTES]; RANKS];
        let new = |(rank, bytes): (usize, &mut Vec<u8>)| {
            let start = bytes.as_mut_ptr().expose_provenance() as u64;
            let mut credits = Credits::new(rank, RANKS, start..start + bytes.len() as u64, false);
            (credits.peers).fill(Peer {
                given: first_number,
                used: first_number,
                ..Peer::default()
            });
            credits
        };
        let ranks = Vec::from_iter(memory.iter_mut().enumerate().map(new));
        let regions = Vec::from_iter(ranks.iter().map(|it| it.regions.clone()));
        let wire = Shuffler {
            rank: 0,
            state: 1,
            regions,
            flying: Vec::new(),
            events: Default::default(),
            needs_data_apart: false,
        };
        (memory, ranks, wire)
    }

    fn transfers(credits: &Credits) -> Vec<Transfer> {
        let messages = (0..3 * RANKS).filter(|message| message / 3 != credits.rank);
        let both_ways = messages.flat_map(|message| {
            [true, false].map(|sends| Transfer {
                sends,
                peer: message / 3,
                address: credits.regions[1].start
                    + ((usize::from(!sends) * 3 * RANKS + message) * BYTES) as u64,
                bytes: BYTES - message % 3,
                filled: [BYTES, 0, 5][message % 3],
            })
        });
        both_ways.collect()
    }

    fn bytes_of(transfer: &Transfer) -> &'static mut [u8] {
        // SAFETY: the test's memory outlives each use, and it holds one slice at a time.
        unsafe { std::slice::from_raw_parts_mut(Ptr::new(transfer.address).at(0), transfer.bytes) }
    }

    #[test]
    fn the_filled_bytes_arrive_whatever_the_order_of_completions_and_among_stray_ones() {
        swap_among_strays(false);
    }

    #[test]
    fn they_do_too_where_bytes_and_data_go_apart() {
        swap_among_strays(true);
    }

    fn swap_among_strays(data_apart: bool) {
        const SWAPS: usize = 40;
        let (_memory, mut ranks, mut wire) = set_up(NUMBERS - 50);
        wire.needs_data_apart = data_apart;
        let value =
            |swap: usize, sender: usize, it: &Transfer| (7 * swap + 3 * sender + it.bytes) as u8;
        let mut begun = [0; RANKS];
        while begun != [SWAPS + 1; RANKS] {
            let rank = wire.below(RANKS);
            let (credits, swap) = (&mut ranks[rank], begun[rank]);
            if credits.is_idle() && swap <= SWAPS {
                let transfers = transfers(credits);
                for it in &transfers {
                    if it.sends {
                        bytes_of(it).fill(value(swap, rank, it));
                    } else if swap > 0 {
                        let mut due = vec![value(swap - 1, it.peer, it); it.filled];
                        due.resize(it.bytes, 0);
                        assert_eq!(*bytes_of(it), due);
                    }
                }
                credits
                    .begin(if swap < SWAPS { &transfers } else { &[] })
                    .unwrap();
                begun[rank] += 1;
            }
            let stray = [data_of(1, 5000), IS_CREDIT | data_of(1, 5000), u32::MAX][wire.below(3)];
            wire.events[rank].push(Event::Landed(stray));
            wire.rank = rank;
            // SAFETY: the memory is this test's.
            unsafe { credits.advance(&mut wire) }.unwrap();
        }
    }

    #[test]
    fn the_shares_of_several_cards_make_up_the_filled_bytes() {
        let (_memory, mut ranks, mut wire) = set_up(0);
        let (send, receive) = (transfers(&ranks[0])[0], transfers(&ranks[1])[1]);
        let (send, mut due) = (Transfer { filled: 40, ..send }, [0; BYTES]);
        for (card, share) in [0..16, 16..32, 32..40, 0..0].into_iter().enumerate() {
            bytes_of(&send).fill(card as u8 + 1);
            due[share].fill(card as u8 + 1);
            ranks[0].card = [card, 4];
            ranks[0].begin(&[send]).unwrap();
            ranks[1].begin(&[receive]).unwrap();
            while !ranks.iter().all(Credits::is_idle) {
                wire.rank = wire.below(2);
                // SAFETY: the memory is this test's.
                unsafe { ranks[wire.rank].advance(&mut wire) }.unwrap();
            }
            assert_eq!(*bytes_of(&receive), due);
        }
    }

    #[test]
    fn a_send_is_never_written_into_a_receive_of_another_size() {
        let (memory, mut ranks, mut wire) = set_up(0);
        let (send, receive) = (transfers(&ranks[0])[0], transfers(&ranks[1])[3]);
        assert!(send.sends && !receive.sends && send.bytes > receive.bytes);
        bytes_of(&send).fill(1);
        for (rank, transfer) in [send, receive].into_iter().enumerate() {
            ranks[rank].begin(&[transfer]).unwrap();
        }
        for turn in 0..200 {
            wire.rank = turn % 2;
            // SAFETY: the memory is this test's.
            unsafe { ranks[turn % 2].advance(&mut wire) }.unwrap();
        }
        assert!(!ranks[0].is_idle() && !memory[1].contains(&1));
    }
}
