//! `ferry selftest`: runs the suite on this machine's hardware.

mod report;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, anyhow};
use ferry_ep::harness::{Machine, ModeFlag, NetworkFlag, Schedule, TooFewRanks};
use ferry_ep::suite::checks::{CHECKS, Check, Requirement};
use ferry_ep::suite::rig::Rig;
use ferry_ep::workload::refuse;
use indicatif::{ProgressBar, ProgressStyle};

use self::report::{Outcome, Report};
use crate::launch_flags::LaunchArgs;
use crate::output::{print, print_line};

/// The checks' memory grows with the square of the ranks.
const MAX_RANKS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    launch: LaunchArgs,

    /// How the ranks share a device; in-turn leaves out the checks that need them side by side
    #[arg(long, value_enum, default_value_t)]
    schedule: Schedule,

    /// Check only this mode
    #[arg(long, value_enum)]
    mode: Option<ModeFlag>,

    /// What carries the rows between nodes [default: FERRY_NETWORK, or what suits the back end]
    #[arg(long, value_enum)]
    network: Option<NetworkFlag>,

    /// Run only the checks whose name contains this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,

    /// Shorten nothing, even for processes that share a GPU, where each wait takes milliseconds
    #[arg(long)]
    full: bool,

    /// Run each check once and the long ones with fewer calls, as processes that share a GPU do
    #[arg(long, conflicts_with = "full")]
    brief: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let checks = choose(args)?;
    let launch = args.launch.resolve(args.schedule, None)?;
    let ranks = launch.topology.ranks();
    if ranks > MAX_RANKS {
        refuse!(
            "selftest takes at most {MAX_RANKS} ranks, and has {ranks}.\nLower --ranks, or test the job's machines a part at a time."
        );
    }
    let Some(machine) = launch.open()? else {
        return Ok(());
    };
    let mut rigs = rigs(args, &machine, ranks);
    // What would fail every check, such as a bad setting, is reported once.
    let links = rigs[0].probe()?;
    if (links.transport.as_ref()).is_some_and(|it| it.name == "fabric") {
        // That setting changes nothing there that latency mode does not.
        rigs.retain(|rig| !rig.fixed_messages);
        rigs.iter_mut()
            .for_each(|rig| rig.network = Some(NetworkFlag::Fabric));
    }

    let (mut runnable, mut left_out) = (Vec::new(), BTreeMap::new());
    for check in checks {
        match check.needs.iter().find(|need| !need.is_met(&rigs[0])) {
            Some(&need) => drop(left_out.insert(check.name, need)),
            None => runnable.push(check),
        }
    }
    let (brief, mut runs) = (rigs[0].brief, Vec::new());
    for (turn, rig) in rigs.iter().enumerate() {
        let (first, step) = if brief { (turn, rigs.len()) } else { (0, 1) };
        runs.extend((runnable.iter().skip(first).step_by(step)).map(|&check| (rig, check)));
    }
    // A job that is ended early, as at Slurm's time limit, leaves the lines that it got to.
    let device = machine.describe();
    let mut heading = Some(format!(
        "back end {device}, {ranks} ranks, windows in {links}"
    ));
    let outcomes = run_checks(&machine, &runs, &mut left_out, |outcome| {
        if args.json || !machine.prints() {
            return Ok(());
        }
        (heading.take().into_iter().chain(outcome.lines())).try_for_each(print_line)
    })?;
    if outcomes.is_empty() {
        let message = match left_out.values().min() {
            Some(Requirement::MoreRanks) | None => {
                format!("the chosen checks need more than {ranks} ranks.")
            }
            Some(need) => format!("the chosen checks need {}.", need.words()),
        };
        match &machine.job {
            Some(job) => return Err(job.shared_error(message, true)),
            None => refuse!("{message}"),
        }
    }

    let failed = outcomes
        .iter()
        .filter(|outcome| outcome.error.is_some())
        .count();
    let report = Report {
        backend: machine.backend(),
        ranks,
        nodes: machine.nodes(),
        links,
        schedule: args.schedule,
        verified: failed == 0,
        passed: outcomes.len() - failed,
        failed,
        brief,
        left_out: left_out.keys().copied().collect(),
        needs: (left_out.iter().map(|(&name, need)| (name, need.words()))).collect(),
        checks: outcomes,
    };
    if machine.prints() {
        print(args.json, &report, report.summary())?;
    }
    let message = format!("{failed} of {} checks failed.", report.checks.len());
    match &machine.job {
        _ if report.verified => Ok(()),
        Some(job) => {
            // A launcher ends every rank when one fails, so none fails before rank 0 has printed.
            job.all_gather(&[])?;
            Err(job.shared_error(message, false))
        }
        None => Err(anyhow!(message)),
    }
}

fn choose(args: &Args) -> Result<Vec<&'static Check>> {
    let only = args.only.as_deref().unwrap_or_default().replace(' ', "_");
    let checks = Vec::from_iter(CHECKS.iter().filter(|check| check.name.contains(&only)));
    if checks.is_empty() {
        refuse!("no check has {only:?} in its name.\nLeave out --only to see them all.");
    }
    Ok(checks)
}

/// Each mode and copy path to check.
fn rigs(args: &Args, machine: &Machine, ranks: usize) -> Vec<Rig> {
    let slow = machine.job.is_some() && machine.shares_gpus(ranks);
    let rig = Rig {
        schedule: args.schedule,
        network: args.network,
        brief: args.brief || (slow && !args.full),
        ..Rig::new(machine.clone(), ranks)
    };
    let mut rigs = rig.in_each_mode();
    rigs.retain(|rig| args.mode.is_none_or(|mode| mode == rig.mode));
    if machine.is_cuda() && !rig.brief {
        let plain = |rig| Rig { tma: false, ..rig };
        rigs.extend(rigs.clone().into_iter().map(plain));
    }
    rigs
}

/// Adds the checks that need more ranks than the job has to `left_out`.
fn run_checks(
    machine: &Machine,
    runs: &[(&Rig, &Check)],
    left_out: &mut BTreeMap<&'static str, Requirement>,
    mut show: impl FnMut(&Outcome) -> Result<()>,
) -> Result<Vec<Outcome>> {
    let progress = match machine.prints() {
        true => ProgressBar::new(runs.len() as u64),
        false => ProgressBar::hidden(),
    };
    progress.set_style(ProgressStyle::with_template(
        "{bar:24} {pos}/{len} {wide_msg}",
    )?);
    let mut outcomes = Vec::new();
    for &(rig, check) in runs {
        progress.set_message(check.name.replace('_', " "));
        let start = Instant::now();
        let error = (check.run)(rig).err();
        progress.inc(1);
        if error
            .as_ref()
            .is_some_and(|error| error.is::<TooFewRanks>())
        {
            left_out.insert(check.name, Requirement::MoreRanks);
            continue;
        }
        if let (Some(_), Some(job)) = (&error, &machine.job) {
            // If a rank has gone, no later check can run.
            job.all_gather(&[])?;
        }
        let copies = if rig.tma { "bulk" } else { "plain" };
        let outcome = Outcome {
            name: check.name,
            mode: rig.mode,
            fixed_messages: rig.fixed_messages,
            copies: machine.is_cuda().then_some(copies),
            seconds: start.elapsed().as_secs_f64(),
            error: error.map(|error| format!("{error:#}")),
        };
        progress.suspend(|| show(&outcome))?;
        outcomes.push(outcome);
    }
    progress.finish_and_clear();
    Ok(outcomes)
}
