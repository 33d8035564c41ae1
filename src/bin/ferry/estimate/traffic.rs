//! Counts where routing sends its rows, one token at a time.

use ferry_ep::harness::Spec;
use ferry_ep::{Placement, Topology};

const CHUNK: usize = 32;

pub struct Traffic<'a> {
    spec: &'a Spec,
    placement: &'a Placement,
    topology: &'a Topology,
    /// By source rank and node: the tokens with an expert there, and the rows that they make.
    /// Then by chunk, whether it has any.
    pub crossing: Vec<Vec<([usize; 2], Vec<bool>)>>,
    /// By rank, those so far.
    tokens: Vec<usize>,
    /// By rank: the bytes of rows that leave it for its neighbours, in dispatch and in combine.
    pub within_nodes: Vec<[u64; 2]>,
    /// The node, the rank and the id of each of one token's experts. Kept for its allocation.
    experts: Vec<(usize, usize, i32)>,
}

impl<'a> Traffic<'a> {
    /// No tokens yet.
    pub fn new(spec: &'a Spec, placement: &'a Placement, topology: &'a Topology) -> Self {
        Self {
            spec,
            placement,
            topology,
            crossing: vec![vec![Default::default(); topology.nodes()]; topology.ranks()],
            tokens: vec![0; topology.ranks()],
            within_nodes: vec![[0; 2]; topology.ranks()],
            experts: Vec::new(),
        }
    }

    /// Counts one token of the rank `source`.
    pub fn add(&mut self, source: usize, ids: &[i32]) {
        let (spec, placement, topology) = (self.spec, self.placement, self.topology);
        let out_bytes = (spec.row_bytes() + 4 * spec.scale_words()) as u64;
        let chunk = self.tokens[source] / CHUNK;
        self.tokens[source] += 1;
        self.experts.clear();
        self.experts.extend(ids.iter().filter_map(|&id| {
            let rank = placement.rank_of(usize::try_from(id).ok()?)?;
            Some((topology.node_of(rank), rank, id))
        }));
        self.experts.sort_unstable();
        self.experts.dedup();
        for on_node in self.experts.chunk_by(|a, b| a.0 == b.0) {
            let node = on_node[0].0;
            let sender = topology.host(source, node);
            let ([tokens, all_rows], chunks) = &mut self.crossing[source][node];
            chunks.resize(chunk + 1, false);
            (*tokens, chunks[chunk]) = (*tokens + 1, true);
            for on_rank in on_node.chunk_by(|a, b| a.1 == b.1) {
                let rank = on_rank[0].1;
                let rows = if spec.grouped() { on_rank.len() } else { 1 };
                *all_rows += rows;
                if rank != sender {
                    let back = if spec.exact || spec.has_late_weights() {
                        rows
                    } else {
                        1
                    };
                    self.within_nodes[sender][0] += out_bytes;
                    self.within_nodes[rank][1] += (back * spec.sum_bytes()) as u64;
                }
            }
        }
    }
}
