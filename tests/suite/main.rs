//! The suite's checks as tests, and the tests that `ferry selftest` cannot run.
//!
//! On one node a check has a test on the CPU, and an ignored one for each of a GPU's copy paths. On
//! several nodes it has one on the CPU. Each runs its check in every mode.

use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, thread};

use ferry_ep::harness::{Backend, Machine};
use ferry_ep::suite::checks::{CHECKS, Run, list_checks};
use ferry_ep::suite::rig::Rig;

/// Set in a process that runs one test.
const ALONE: &str = "FERRY_TEST_ALONE";

/// Ranks that wait for each other need the whole GPU, so its tests run one at a time.
static GPU: Mutex<()> = Mutex::new(());

/// Each rank's node: two of two ranks, three of different sizes, and two whose ranks alternate.
const TOPOLOGIES: [&[usize]; 3] = [&[0, 0, 1, 1], &[0, 1, 1, 2, 2, 2], &[0, 1, 0, 1, 0]];

/// Makes the module `$name`, whose tests give `$check` to `$runner` in each of the places. The
/// check is the function `$name` unless it is given.
macro_rules! tests {
    ($places:tt $name:ident: $runner:ident) => {
        tests! { $places $name: $runner, super::$name }
    };
    ([$($place:ident)*] $name:ident: $runner:ident, $check:expr) => {
        mod $name {
            use ferry_ep::harness::Backend;

            $(tests!(@$place $runner, $check);)*
        }
    };
    (@on_one_node $runner:ident, $check:expr) => {
        #[test]
        fn cpu() {
            crate::$runner(Backend::Cpu, true, &[&[]], $check);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn cuda_tma() {
            crate::$runner(Backend::Cuda, true, &[&[]], $check);
        }

        #[test]
        #[ignore = "needs a GPU"]
        fn cuda_plain() {
            crate::$runner(Backend::Cuda, false, &[&[]], $check);
        }
    };
    (@on_nodes $runner:ident, $check:expr) => {
        #[test]
        fn cpu_nodes() {
            crate::$runner(Backend::Cpu, true, &crate::TOPOLOGIES, $check);
        }
    };
}

macro_rules! test_each {
    ($($needs:tt $places:tt { $($module:ident::$name:ident,)* })*) => {
        $($(tests! { $places $name: run, crate::listed(stringify!($name)) })*)*
    };
}
list_checks!(test_each);

mod balancing;
mod log;
#[cfg(target_os = "linux")]
mod lost_ranks;
#[cfg(target_os = "linux")]
mod masked_ranks;
#[cfg(target_os = "linux")]
mod processes;
mod properties;
mod resources;
mod smallest_window;

fn listed(name: &str) -> Run {
    CHECKS.iter().find(|check| check.name == name).unwrap().run
}

fn lock_gpu(backend: Backend) -> Option<MutexGuard<'static, ()>> {
    (backend == Backend::Cuda).then(|| GPU.lock().unwrap_or_else(PoisonError::into_inner))
}

/// An empty topology is one node.
fn run(backend: Backend, tma: bool, topologies: &[&[usize]], check: Run) {
    // Opening a context takes longer than most checks, so one stays open.
    static OPEN: Mutex<Option<Machine>> = Mutex::new(None);
    let on_gpu = backend == Backend::Cuda;
    let _gpu = lock_gpu(backend);
    let machine = Machine::open(backend).unwrap();
    if on_gpu {
        OPEN.lock().unwrap().get_or_insert(machine.clone());
    }
    for nodes in topologies {
        let ranks = if on_gpu { 8 } else { nodes.len().max(4) };
        let rig = Rig {
            tma,
            ..Rig::new(machine.clone().on_nodes(nodes), ranks)
        };
        for rig in rig.in_each_mode() {
            if let Err(error) = check(&rig) {
                let (mode, fixed) = (rig.mode, rig.fixed_messages);
                panic!("in {mode:?} mode, nodes {nodes:?}, fixed messages {fixed}: {error:#}");
            }
        }
    }
}

/// Runs the test again in a process of its own, where other tests cannot disturb what it measures.
fn run_alone(backend: Backend, tma: bool, topologies: &[&[usize]], check: Run) {
    if env::var_os(ALONE).is_some() {
        return run(backend, tma, topologies, check);
    }
    let _gpu = lock_gpu(backend);
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command
        .args([&test, "--exact", "--include-ignored"])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && text.contains(" 1 passed"),
        "{text}"
    );
}
