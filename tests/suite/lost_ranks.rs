//! One process of a job is killed or stopped. The others name it, and carry on without it.
//!
//! Each test runs itself again as the ranks. `FERRY_TEST_NODES=2,2` gives them those nodes.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ferry_ep::Exchange;
use ferry_ep::harness::{Backend, ModeFlag, Rank, node_of_each_rank};
use ferry_ep::suite::rig::{
    Calls, Rig, RoundBuilder, RoundTrip, failure, run_rounds, says, set_up, smallest_cap,
};
use rustix::process::Signal;

use crate::processes::{self, LONG_TIMEOUT};

/// Set-up must fit in this too, on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The victim, its signal, and when it gets that.
struct Case(usize, Signal, When);

#[derive(Clone, Copy)]
enum When {
    BeforeSetUp,
    AfterHalves(usize),
    /// At any point of calls that stream through the smallest window.
    InMidStream,
}
use When::*;

const CASES: [(ModeFlag, Case); 7] = [
    (ModeFlag::Throughput, Case(0, Signal::KILL, AfterHalves(1))),
    (ModeFlag::Latency, Case(1, Signal::KILL, AfterHalves(3))),
    (ModeFlag::Throughput, Case(2, Signal::KILL, BeforeSetUp)),
    (ModeFlag::Latency, Case(0, Signal::STOP, AfterHalves(2))),
    (ModeFlag::Throughput, Case(2, Signal::STOP, AfterHalves(0))),
    (ModeFlag::Throughput, Case(0, Signal::STOP, BeforeSetUp)),
    (ModeFlag::Throughput, Case(1, Signal::KILL, InMidStream)),
];

mod a_killed_or_stopped_process_is_named_and_the_rest_carry_on {
    use super::{Backend, run};

    #[test]
    fn cpu() {
        run(Backend::Cpu).unwrap();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn cuda() {
        run(Backend::Cuda).unwrap();
    }
}

fn run(backend: Backend) -> Result<()> {
    let nodes = node_of_each_rank(&processes::listed("FERRY_TEST_NODES")?.unwrap_or_default());
    ensure!(!matches!(nodes.len(), 1 | 2), "the cases need three ranks");
    processes::run(backend, &nodes, &CASES)
}

impl processes::Case for Case {
    fn lost_rank(&self) -> Option<usize> {
        Some(self.0)
    }

    fn run(&self, rig: &Rig, rank: Rank) -> Result<()> {
        let &Self(victim, ..) = self;
        let error = lose_the_victim(rig, &rank, self)?;
        ensure!(error.missing_rank() == Some(victim), error);
        says(&error, &[&format!("rank {victim}")])?;

        let survivors = rank.group.without(&[victim], LONG_TIMEOUT)?;
        let rank = Rank::of_process(survivors, rank.device, LONG_TIMEOUT);
        let rig = rig.with_ranks(rig.ranks - 1);
        let rounds = rig.build(rig.varied(3))?;
        let mut handles = Vec::new();
        for _ in 0..3 {
            let mut exchange = set_up(&rank, &rig.config(&rounds))?;
            run_rounds(&rank, &mut exchange, &rounds)?;
            rank.barrier()?;
            drop(exchange);
            let windows = fs::read_to_string("/proc/self/maps")?
                .matches("ferry-window")
                .count();
            ensure!(windows == 0, "{windows} windows are still mapped");
            handles.push([
                fs::read_dir("/proc/self/fd")?.count(),
                fs::read_dir("/proc/self/task")?.count(),
            ]);
            // A rank that ended now would close a connection that the others are counting.
            rank.barrier()?;
        }
        ensure!(
            (0..2).all(|kind| handles[2][kind] <= handles[1][kind]),
            "descriptors and threads grew: {handles:?}"
        );
        Ok(())
    }
}

/// The error that this rank gets. The victim does not return.
fn lose_the_victim(rig: &Rig, rank: &Rank, case: &Case) -> Result<ferry_ep::Error> {
    let rounds = rig.build([rig.round(0)])?;
    let config = rig.config(&rounds).timeout(TIMEOUT);
    let &Case(victim, signal, when) = case;
    let is_victim = rank.index == victim;
    let die_if_victim = || match is_victim {
        true => processes::die(signal),
        false => Ok(()),
    };
    // Once with a long timeout, so that whatever is slow the first time is over.
    run_rounds(rank, &mut set_up(rank, &rig.config(&rounds))?, &rounds)?;
    rank.barrier()?;
    let completed = match when {
        BeforeSetUp => {
            die_if_victim()?;
            let exchange = Exchange::new(&rank.group, &rank.device, &config);
            return exchange.err().context("set-up passed");
        }
        InMidStream => return stream_until_lost(rig, rank, is_victim.then_some(signal)),
        AfterHalves(completed) => completed,
    };

    let mut exchange = set_up(rank, &config)?;
    let mut trip = RoundTrip::new(rank, &exchange, &rounds[0], Calls::Halves)?;
    rank.barrier()?;
    let start = Instant::now();
    let count = if is_victim { completed } else { 200 };
    let calls = trip.halves(0..count, &mut exchange);
    die_if_victim()?;
    let error = failure(calls, &mut exchange)?;
    let waited = start.elapsed();
    ensure!(waited < 3 * TIMEOUT, "100 calls took {waited:?} to fail");
    Ok(error)
}

fn stream_until_lost(rig: &Rig, rank: &Rank, signal: Option<Signal>) -> Result<ferry_ep::Error> {
    let rounds = rig.build([RoundBuilder::new(rig.shape(), &vec![600; rig.ranks], 0)])?;
    let config = rig.config(&rounds).timeout(TIMEOUT);
    let cap = smallest_cap(&config, rank.group.topology());
    let mut exchange = set_up(rank, &config.max_window_bytes(cap))?;
    let mut trip = RoundTrip::new(rank, &exchange, &rounds[0], Calls::Whole)?;
    trip.run(&mut exchange)?;
    if let Some(signal) = signal {
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            processes::die(signal)
        });
    }
    loop {
        let calls = trip.calls(0..2, &mut exchange);
        if let Err(error) = calls.and_then(|()| Ok(exchange.synchronize()?)) {
            return error.downcast();
        }
    }
}
