//! The bytes that a call would give the network, from the same arithmetic as its messages.

use super::messages::{MessageLayout, sent_bytes};
use super::rounds::Swaps;
use crate::model::abi::*;
use crate::model::{Config, Network, Topology};
use crate::path::{self, Messages};
use crate::window::Offsets;

/// See [`Config::network_bytes`].
pub fn bytes_sent<'a>(
    config: &Config,
    topology: &Topology,
    offsets: &Offsets,
    network: Option<Network>,
    crossing: impl Fn(usize, usize) -> ([usize; 2], &'a [bool]),
) -> [u64; 2] {
    let window = offsets.tracks[0];
    let (rank, streams) = (window.rank as usize, window.has_rings());
    let layout = MessageLayout::new(topology, rank, offsets.extent(config), [0; 2]);
    let (messages, _) = path::messages(
        config.mode,
        streams,
        window.nodes,
        network,
        config.fixed_messages,
    );
    [CALL_DISPATCH, CALL_COMBINE].map(|kind| {
        let (mut args, combining) = (RelayArgs::default(), kind == CALL_COMBINE);
        (
            args.call.window,
            args.call.header.form,
            args.call.plan.top_k,
        ) = (window, kind, config.top_k as u32);
        let row_bytes = if combining {
            config.combine_bytes
        } else {
            config.dispatch_bytes
        };
        args.call.row_bytes = row_bytes.next_multiple_of(16) as u32;
        args.exact = (combining && config.exact).into();
        args.weighs = (combining && config.late_weights && !config.exact).into();
        let swaps = Swaps::new(&args, path::rounds(config.mode, streams).0);

        let in_swap = |has_routing, round| {
            sent_bytes(&layout.transfers(&swaps.swap(has_routing, round), messages, &[]))
        };
        let real_rows = |&peer: &usize| {
            let (home, relay) = if combining {
                (peer, rank)
            } else {
                (rank, peer)
            };
            let (sizes, chunks) = crossing(home, topology.node_of(relay));
            let rounds = chunks
                .chunks(swaps.rounds.chunks as usize)
                .filter(|round| round.contains(&true));
            rounds.count() as u64 * swaps.rounds.rows_at
                + sizes[args.exact as usize] as u64 * swaps.rounds.row_stride
        };
        let (relays, relayed) = layout.partners().split_at(topology.nodes() - 1);
        in_swap(true, None)
            + match messages {
                Messages::Fixed => (0..swaps.count(u32::MAX))
                    .map(|round| in_swap(false, Some(round)))
                    .sum::<u64>(),
                _ => (if combining { relayed } else { relays })
                    .iter()
                    .map(real_rows)
                    .sum(),
            }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_routing_message_of_four_gibibytes_is_counted_whole() {
        let config = Config::new(8, 2, 1).max_tokens(1 << 29);
        let topology = Topology::new(&[0, 1]).unwrap();
        let [dispatch, _] = config
            .network_bytes(&topology, 0, |_, _| ([0, 0], &[]))
            .unwrap();
        assert_eq!(dispatch, (4 << 30) + size_of::<MessageHead>() as u64);
    }
}
