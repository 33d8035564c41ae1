//! Ranks that share a GPU: blocks that wait must not keep out the blocks that they wait for.
//!
//! That holds within a process. Processes take turns on a GPU, and each has all of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Tuning;
use crate::model::{Result, require};

/// The driver's default and largest `CUDA_DEVICE_MAX_CONNECTIONS`.
const DEFAULT_QUEUES: usize = 8;
const MAX_QUEUES: usize = 32;

/// The most SMs that a track holds, in each mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sms {
    pub throughput: u32,
    pub latency: u32,
    /// The tracks of all ranks that run on the GPU at once.
    pub side_by_side: u32,
}

/// What one rank asks of its GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct GpuUser {
    pub node: usize,
    pub process: u64,
    pub gpu: usize,
    pub gpu_sms: usize,
    pub stream: usize,
    pub tracks: usize,
    pub sms: Option<usize>,
}

/// The SMs for each of `own`'s tracks, provided that all tracks on its GPU can run side by side.
/// `queues` is `CUDA_DEVICE_MAX_CONNECTIONS`.
pub fn share_of_sms(
    users: &[GpuUser],
    own: GpuUser,
    queues: Option<usize>,
    tuning: &Tuning,
) -> Result<Sms> {
    let queues = queues.unwrap_or(DEFAULT_QUEUES).min(MAX_QUEUES);
    let GpuUser {
        gpu,
        gpu_sms,
        tracks,
        ..
    } = own;
    // Ranks on one stream run one after another.
    let mut streams = BTreeMap::<_, Vec<_>>::new();
    for user in users
        .iter()
        .filter(|user| (user.process, user.gpu) == (own.process, gpu))
    {
        streams.entry(user.stream).or_default().push(user.sms);
    }
    // Their relays' streams can hold each other up until the timeout, and NCCL refuses them anyway.
    require!(
        streams.values().flatten().count() == 1 || users.iter().all(|user| user.node == own.node),
        "ranks of one process share GPU {gpu}, which a job of several nodes does not allow.\n\
         Give each rank a GPU, or a process of its own."
    );
    let side_by_side = streams.len() * tracks;
    require!(
        streams.len() == 1 || side_by_side <= queues,
        "{side_by_side} streams share GPU {gpu}, which runs only {queues} side by side.\n\
         Use fewer ranks, or set CUDA_DEVICE_MAX_CONNECTIONS (at most {MAX_QUEUES}) before CUDA starts."
    );

    let default = (gpu_sms / side_by_side).clamp(1, tuning.default_sms);
    let widest = |asked: &Vec<Option<usize>>| asked.iter().map(|sms| sms.unwrap_or(default)).max();
    let wanted = streams
        .values()
        .filter_map(widest)
        .fold(0, usize::saturating_add)
        .saturating_mul(tracks);
    require!(
        wanted <= gpu_sms,
        "the ranks and tracks on GPU {gpu} ask for {wanted} SMs in all, and it has {gpu_sms}.\n\
         Lower Config::sms to {}.",
        gpu_sms / side_by_side
    );
    // Blocks of a send wait for no other, so it gets through even if all other tracks are waiting.
    let spread = match side_by_side - 1 {
        0 => gpu_sms,
        others => (gpu_sms.saturating_sub(tuning.spare_sms) / others).max(1),
    };
    let anyone_chose = streams.values().flatten().any(Option::is_some);
    Ok(Sms {
        throughput: own.sms.unwrap_or(default) as u32,
        latency: own
            .sms
            .unwrap_or(if anyone_chose { default } else { spread }) as u32,
        side_by_side: side_by_side as u32,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(users: &[GpuUser], own: GpuUser, queues: usize) -> Result<Sms> {
        share_of_sms(users, own, Some(queues), &Tuning::DEFAULT)
    }

    fn users(ranks: usize, streams: usize, sms: Option<usize>) -> Vec<GpuUser> {
        let user = |rank| GpuUser {
            node: 0,
            process: 0,
            gpu: 0,
            gpu_sms: 132,
            stream: rank % streams,
            tracks: 1,
            sms,
        };
        (0..ranks).map(user).collect()
    }

    #[test]
    fn ranks_get_a_share_that_lets_all_run_at_once() {
        let cases = [
            (1, 1, None, 16, 132),
            (2, 2, None, 16, 124),
            (8, 8, None, 16, 17),
            (32, 32, None, 4, 4),
            (8, 1, Some(100), 100, 100),
        ];
        for (ranks, streams, asked, throughput, latency) in cases {
            let users = users(ranks, streams, asked);
            assert_eq!(
                share(&users, users[0], 32),
                Ok(Sms {
                    throughput,
                    latency,
                    side_by_side: streams as u32,
                })
            );
        }
    }

    #[test]
    fn each_process_has_the_whole_gpu() {
        let mut all = users(40, 40, Some(132));
        for (process, user) in (0..).zip(&mut all) {
            user.process = process;
        }
        assert_eq!(
            share(&all, all[0], 8),
            Ok(share(&all[..1], all[0], 8).unwrap())
        );
    }

    #[test]
    fn on_several_nodes_only_processes_may_share_a_gpu() {
        let mut all = users(2, 2, None);
        all[1].node = 1;
        let error = share(&all, all[0], 8).unwrap_err().to_string();
        assert!(error.contains("a process of its own"), "{error}");
        all[1].process = 1;
        assert!(share(&all, all[0], 8).is_ok());
    }

    #[test]
    fn ranks_that_would_keep_each_other_out_are_refused() {
        let cases = [
            (8, Some(17), 32, "136 SMs"),
            (9, None, 8, "CUDA_DEVICE_MAX_CONNECTIONS"),
        ];
        for (ranks, asked, queues, expected) in cases {
            let users = users(ranks, ranks, asked);
            let error = share(&users, users[0], queues).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
