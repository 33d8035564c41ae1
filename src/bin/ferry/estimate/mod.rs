//! `ferry estimate`: the window and the bytes on each kind of link, for a job that is not run.

mod report;
mod traffic;

use anyhow::{Context, Result};
use ferry_ep::harness::{Loads, Round, node_of_each_rank};
use ferry_ep::reference::{Balanced, Ordinals};
use ferry_ep::workload::{self, Routes, Workload, refuse, within};
use ferry_ep::{MAX_RANKS, Topology};
use indicatif::ProgressBar;

use self::report::{Link, Report};
use self::traffic::Traffic;
use crate::call_flags::{self, CallArgs, Imbalance, Summary};
use crate::output;

const DEFAULT_RANKS_PER_NODE: usize = 8;
/// The progress bar reads the clock each time that it moves.
const TOKENS_A_TICK: u64 = 1 << 18;

#[derive(clap::Args)]
pub struct Args {
    /// The number of nodes, or a list of their sizes such as 1,2,3
    #[arg(long, value_name = "N|SIZES", default_value = "1", value_delimiter = ',', allow_negative_numbers = true, value_parser = within(1, MAX_RANKS))]
    nodes: Vec<usize>,

    /// With a number of nodes, the size of each [default: 8]
    #[arg(long, value_name = "R", allow_negative_numbers = true, value_parser = within(1, MAX_RANKS))]
    ranks_per_node: Option<usize>,

    /// Gigabytes a second that a rank can send within its node; the default is an H100's NVLink
    #[arg(long, value_name = "GB/s", default_value_t = 350.0, allow_negative_numbers = true, value_parser = speed)]
    node_link_speed: f64,

    /// Gigabytes a second that a rank can send to other nodes; the default is a 400 Gb/s card
    #[arg(long, value_name = "GB/s", default_value_t = 50.0, allow_negative_numbers = true, value_parser = speed)]
    network_speed: f64,

    #[command(flatten)]
    workload: workload::Args,

    #[command(flatten)]
    call: CallArgs,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn speed(text: &str) -> Result<f64, String> {
    let speed = (text.parse().ok()).filter(|speed| (1e-6..=1e9).contains(speed));
    speed.ok_or_else(|| "it must be a number of gigabytes a second, from 1e-6 to 1e9".to_owned())
}

pub fn run(args: &Args) -> Result<()> {
    let topology = args.topology()?;
    let workload = (args.workload).resolve(topology.ranks(), args.call.default_tokens())?;
    let (spec, tokens) = (
        args.call.spec(&workload, &topology)?,
        workload.most_tokens(),
    );
    if !spec.row_bytes().is_multiple_of(16) {
        refuse!(
            "a row has {} bytes, but must have a multiple of 16 bytes.\nChange --hidden.",
            spec.row_bytes()
        );
    }
    // The settings follow from the spec, so the round needs none of the tokens.
    let rounds = [Round::new(spec, vec![Routes::default(); topology.ranks()])?];
    let config = args.call.config(&rounds);
    let window_bytes = call_flags::window_bytes(&config, &topology).with_context(|| {
        format!(
            "cannot size {} ranks with --tokens {tokens}",
            topology.ranks()
        )
    })?;

    let progress = ProgressBar::new(workload.tokens.iter().sum::<usize>() as u64);
    let Round {
        spec,
        placement,
        slots,
        ..
    } = &rounds[0];
    let (mut traffic, mut counted) = (Traffic::new(spec, &slots.placement, &topology), 0);
    let mut balanced = (spec.spare_slots > 0).then(|| balance(&workload, &rounds[0], &topology));
    let [mut before, mut after] = [(); 2].map(|()| Loads::of(placement, []));
    workload.for_each_token(|rank, token| {
        let chosen = balanced.as_mut().map(|(balanced, ordinals)| {
            ordinals[rank].next(&token.ids, |expert, ordinal| {
                balanced.slot(rank, expert, ordinal)
            })
        });
        let ids = chosen.as_ref().unwrap_or(&token.ids);
        before.add(placement, &token.ids);
        after.add(&slots.placement, ids);
        traffic.add(rank, ids);
        counted += 1;
        if counted % TOKENS_A_TICK == 0 {
            progress.set_position(counted);
        }
    });
    progress.finish_and_clear();
    let crossing = |source: usize, node: usize| {
        let (sizes, chunks) = &traffic.crossing[source][node];
        (*sizes, &chunks[..])
    };
    let network = (0..topology.ranks())
        .map(|rank| config.network_bytes(&topology, rank, crossing))
        .collect::<Result<Vec<_>, _>>()?;
    let link = |bytes, gigabytes_a_second| Link {
        bytes,
        gigabytes_a_second,
    };
    let report = Report {
        job: Summary::new(&workload, args.call),
        nodes: topology.nodes(),
        window_bytes,
        imbalance: Imbalance::new(before, after),
        node_link: link(traffic.within_nodes, args.node_link_speed),
        network: link(network, args.network_speed),
    };
    output::print(args.json, &report.json()?, &report)
}

/// Goes over the tokens once. It returns their copies, and each rank's ordinals at its first token.
fn balance(workload: &Workload, round: &Round, topology: &Topology) -> (Balanced, Vec<Ordinals>) {
    let start = || vec![Ordinals::new(round.placement.experts()); topology.ranks()];
    let mut ordinals = start();
    workload
        .for_each_token(|rank, token| drop(ordinals[rank].next(&token.ids, |expert, _| expert)));
    let rows = Vec::from_iter(ordinals.into_iter().map(|it| it.0));
    (
        round
            .spec
            .balancing()
            .plan(&rows, &round.placement, topology),
        start(),
    )
}

impl Args {
    fn topology(&self) -> Result<Topology> {
        let sizes = match (&self.nodes[..], self.ranks_per_node) {
            (&[nodes], size) => vec![size.unwrap_or(DEFAULT_RANKS_PER_NODE); nodes],
            (sizes, None) => sizes.to_vec(),
            _ => refuse!("--nodes already lists the nodes' sizes.\nLeave out --ranks-per-node."),
        };
        let ranks: usize = sizes.iter().sum();
        if ranks > MAX_RANKS {
            refuse!("the nodes have {ranks} ranks in all, and the limit is {MAX_RANKS}.");
        }
        Ok(Topology::new(&node_of_each_rank(&sizes))?)
    }
}
