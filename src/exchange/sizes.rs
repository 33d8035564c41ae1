//! What an exchange would take, worked out without making one.

use crate::model::{Config, Result, Topology, check_sizes};
use crate::network;
use crate::system::resolve_network;
use crate::window::{Extent, Offsets};

impl Config {
    /// The size of each rank's window on one node of `ranks`, or why the settings are refused.
    pub fn window_bytes(&self, ranks: usize) -> Result<usize> {
        self.window_bytes_on(&self.one_node(ranks)?, 0)
    }

    fn one_node(&self, ranks: usize) -> Result<Topology> {
        check_sizes(self.experts, ranks)?;
        Topology::new(&vec![0; ranks])
    }

    /// The size of the window of `rank`, with its buffers for other nodes.
    pub fn window_bytes_on(&self, topology: &Topology, rank: usize) -> Result<usize> {
        self.offsets(topology, rank).map(|(_, bytes)| bytes)
    }

    /// The most that this is on any rank.
    pub fn largest_window_bytes(&self, topology: &Topology) -> Result<usize> {
        let mut ranks = topology.first_ranks().into_values();
        ranks.try_fold(0, |most, rank| {
            Ok(self.window_bytes_on(topology, rank)?.max(most))
        })
    }

    /// The layout of a rank's window, and its size.
    pub(super) fn offsets(&self, topology: &Topology, rank: usize) -> Result<(Offsets, usize)> {
        self.check_on(topology, rank)?;
        let topology = &*self.nodes_in(topology)?;
        let buffers = |rank, extent| self.buffer_bytes(topology, rank, extent);
        let offsets = Offsets::new(self, topology, rank, &buffers)?;
        let bytes = offsets.bytes + buffers(rank, offsets.extent(self));
        Ok((offsets, bytes))
    }

    /// The least cap under which no row streams.
    pub(super) fn bytes_without_rings(&self, topology: &Topology) -> usize {
        let buffers = |rank, extent| self.buffer_bytes(topology, rank, extent);
        Offsets::most_bytes(self, topology, self.max_tokens, &buffers)
    }

    fn buffer_bytes(&self, topology: &Topology, rank: usize, extent: Extent) -> usize {
        self.tracks * network::buffer_bytes(topology, rank, extent)
    }

    /// The bytes that `rank` sends to other nodes in a dispatch, and in a combine, whose rows and
    /// top-k are as large as these settings allow.
    ///
    /// `crossing(source, node)` gives the tokens of a rank that have an expert on another node, and
    /// the rows that they become there; and by chunk of 32 tokens whether it has any. It is public for `ferry estimate` alone.
    #[doc(hidden)]
    pub fn network_bytes<'a>(
        &self,
        topology: &Topology,
        rank: usize,
        crossing: impl Fn(usize, usize) -> ([usize; 2], &'a [bool]),
    ) -> Result<[u64; 2]> {
        let offsets = self.offsets(topology, rank)?.0;
        let network = resolve_network(self.network)?;
        Ok(network::bytes_sent(
            self, topology, &offsets, network, crossing,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deepseek_v3_windows_fit_their_budgets() {
        let shape = Config::new(7168, 256, 8);
        assert!(shape.clone().max_tokens(4096).window_bytes(8).unwrap() <= 560_000_000);
        assert!(shape.max_tokens(128).tracks(2).window_bytes(8).unwrap() <= 64_000_000);
    }

    #[test]
    fn between_nodes_4096_tokens_stream_through_a_cap_that_every_rank_keeps() {
        let uneven = [0, 1, 1, 2, 2, 2].to_vec();
        let of_eight = |ranks: usize| Vec::from_iter((0..ranks).map(|rank| rank / 8));
        for (nodes, megabytes) in [(of_eight(64), 384), (of_eight(1024), 1000), (uneven, 64)] {
            let (topology, cap) = (Topology::new(&nodes).unwrap(), megabytes * 1_000_000);
            let config = Config::new(7168, 256, 8).max_window_bytes(cap);
            let windows =
                [0, 1, 5, nodes.len() - 1].map(|rank| config.offsets(&topology, rank).unwrap());
            let rings = windows
                .each_ref()
                .map(|(offsets, _)| offsets.tracks[0].ring_tokens);
            assert!(
                windows.iter().all(|&(_, bytes)| bytes <= cap),
                "{megabytes} MB"
            );
            assert_eq!(rings, [rings[0]; 4]);
        }
    }

    #[test]
    fn more_experts_add_only_their_counts() {
        let bytes = |experts| Config::new(7168, experts, 8).window_bytes(8).unwrap();
        assert!(bytes(8192) - bytes(256) < 1_400_000);
    }

    #[test]
    fn a_cap_is_kept_and_nearly_filled() {
        for (tokens, tracks, cap) in [(4096, 1, 64), (65536, 1, 64), (65536, 2, 64), (33, 1, 5)] {
            let config = Config::new(7168, 256, 8).max_tokens(tokens).tracks(tracks);
            let bytes = config
                .max_window_bytes(cap * 1_000_000)
                .window_bytes(8)
                .unwrap();
            assert!(bytes <= cap * 1_000_000 && bytes + tracks * 4_200_000 > cap * 1_000_000);
        }
    }

    #[test]
    fn reserved_bytes_are_filled_and_more_of_them_never_hold_fewer_tokens() {
        use crate::model::Mode::{Latency, Throughput};
        for (mode, masks) in [(Latency, false), (Latency, true), (Throughput, false)] {
            let mut held = 0;
            for megabytes in 4..200 {
                let settings = |it: Config| {
                    let it = it.mode(mode).mask_dead_ranks(masks).tracks(2);
                    it.reserved_bytes(megabytes << 20)
                };
                let first = settings(Config::new(8, 8192, 1).max_tokens(1));
                let unused = (megabytes << 20) - first.window_bytes(8).unwrap();
                let shape = settings(Config::new(7168, 256, 8).max_tokens(256));
                let now = first
                    .tokens_held(&shape, &first.one_node(8).unwrap())
                    .unwrap();
                assert!(unused < 4096 && now >= held, "{megabytes} MiB, {mode}");
                held = now;
            }
            assert_eq!(held, 256);
        }
    }

    #[test]
    fn between_nodes_every_rank_keeps_within_its_reserved_bytes_and_holds_as_many_tokens() {
        let of_eight = Vec::from_iter((0..64).map(|rank| rank / 8));
        for nodes in [of_eight, [0, 1, 1, 2, 2, 2].to_vec()] {
            let (topology, mut held) = (Topology::new(&nodes).unwrap(), 0);
            for megabytes in (16..400).step_by(16) {
                let settings = |it: Config| it.late_weights(true).reserved_bytes(megabytes << 20);
                let first = settings(Config::new(8, 256, 8).max_tokens(1));
                let shape = settings(Config::new(7168, 256, 8).max_tokens(256));
                let windows = [0, 1, 2, 5].map(|rank| first.offsets(&topology, rank).unwrap());
                let rings = windows.each_ref().map(|(offsets, _)| {
                    let window = offsets.room.reshape(offsets.tracks[0], &shape);
                    window.map_or(0, |window| window.ring_tokens)
                });
                let most = windows.iter().map(|it| it.1).max().unwrap();
                assert!((megabytes << 20) - most < 100_000, "{megabytes} MiB");
                assert!(
                    rings == [rings[0]; 4] && rings[0] >= held,
                    "{megabytes} MiB"
                );
                held = rings[0];
            }
            assert!(held >= 192, "{held} tokens");
        }
    }

    #[test]
    fn a_cap_that_holds_every_token_changes_nothing() {
        let config = Config::new(7168, 256, 8).mask_dead_ranks(true);
        let bytes = config.window_bytes(8).unwrap();
        assert_eq!(config.max_window_bytes(bytes).window_bytes(8), Ok(bytes));
    }
}
