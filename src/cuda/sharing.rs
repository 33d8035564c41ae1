//! Ranks that share a GPU: blocks that wait must not keep out the blocks that they wait for.
//!
//! That holds within a process. Processes take turns on a GPU, and each has all of it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use serde::{Deserialize, Serialize};

use super::Context as _;
use crate::error::require;
use crate::variables::variable;
use crate::{Config, Result};

/// Enough to fill a link, and few enough to leave the GPU to the model.
const DEFAULT_SMS: usize = 16;
/// The driver's default and largest `CUDA_DEVICE_MAX_CONNECTIONS`.
const DEFAULT_QUEUES: usize = 8;
const MAX_QUEUES: usize = 32;

/// SMs that waiting blocks leave free in latency mode, for another track's send and for NCCL.
const SPARE_SMS: usize = 8;

/// The most SMs that a track holds, in each mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sms {
    pub throughput: u32,
    pub latency: u32,
    /// The tracks of all ranks that run on the GPU at once.
    pub side_by_side: u32,
}

/// Processes of different machines or containers can have the same id.
static PROCESS_SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// What one rank asks of its GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tenant {
    process: u64,
    gpu: usize,
    gpu_sms: usize,
    stream: usize,
    tracks: usize,
    sms: Option<usize>,
}

impl Tenant {
    pub fn new(stream: &CudaStream, config: &Config) -> Result<Self> {
        let context = stream.context();
        let gpu_sms = context
            .attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
            .doing("counting SMs")?;
        Ok(Self {
            process: PROCESS_SEED.hash_one(std::process::id()),
            gpu: context.ordinal(),
            gpu_sms: gpu_sms as usize,
            stream: stream.cu_stream().addr(),
            tracks: config.tracks,
            sms: config.sms,
        })
    }
}

/// The SMs for each of `rank`'s tracks, provided that all tracks on its GPU can run side by side.
pub fn share_of_sms(tenants: &[Tenant], rank: usize) -> Result<Sms> {
    let queues = variable("CUDA_DEVICE_MAX_CONNECTIONS").and_then(|text| text.parse().ok());
    share(
        tenants,
        tenants[rank],
        queues.unwrap_or(DEFAULT_QUEUES).min(MAX_QUEUES),
    )
}

fn share(tenants: &[Tenant], own: Tenant, queues: usize) -> Result<Sms> {
    let Tenant {
        gpu,
        gpu_sms,
        tracks,
        ..
    } = own;
    // Ranks on one stream run one after another.
    let mut streams = BTreeMap::<_, Vec<_>>::new();
    for tenant in tenants
        .iter()
        .filter(|tenant| (tenant.process, tenant.gpu) == (own.process, gpu))
    {
        streams.entry(tenant.stream).or_default().push(tenant.sms);
    }
    let side_by_side = streams.len() * tracks;
    require!(
        streams.len() == 1 || side_by_side <= queues,
        "{side_by_side} streams share GPU {gpu}, which runs only {queues} side by side.\n\
         Use fewer ranks, or set CUDA_DEVICE_MAX_CONNECTIONS (at most {MAX_QUEUES}) before CUDA starts."
    );

    let default = (gpu_sms / side_by_side).clamp(1, DEFAULT_SMS);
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
        others => (gpu_sms.saturating_sub(SPARE_SMS) / others).max(1),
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

    fn tenants(ranks: usize, streams: usize, sms: Option<usize>) -> Vec<Tenant> {
        let tenant = |rank| Tenant {
            process: 0,
            gpu: 0,
            gpu_sms: 132,
            stream: rank % streams,
            tracks: 1,
            sms,
        };
        (0..ranks).map(tenant).collect()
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
            let tenants = tenants(ranks, streams, asked);
            assert_eq!(
                share(&tenants, tenants[0], 32),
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
        let mut all = tenants(40, 40, Some(132));
        for (process, tenant) in (0..).zip(&mut all) {
            tenant.process = process;
        }
        assert_eq!(
            share(&all, all[0], 8),
            Ok(share(&all[..1], all[0], 8).unwrap())
        );
    }

    #[test]
    fn ranks_that_would_keep_each_other_out_are_refused() {
        let cases = [
            (8, Some(17), 32, "136 SMs"),
            (9, None, 8, "CUDA_DEVICE_MAX_CONNECTIONS"),
        ];
        for (ranks, asked, queues, expected) in cases {
            let tenants = tenants(ranks, ranks, asked);
            let error = share(&tenants, tenants[0], queues).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
