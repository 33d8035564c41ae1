//! Set-up: the ranks compare settings, then allocate, then map each other's windows.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use serde::{Deserialize, Serialize};

use super::monitor::Monitor;
use super::packets;
use super::placing::SharedPlacement;
use super::plan::PlanLimits;
use super::resources::{Endpoint, ProcessResources, RankResources};
use super::tuning::TuningFile;
use crate::backend::{Backend, Launcher, Runner, cpu};
use crate::device::{Context as _, Device, GpuId, can_export};
use crate::group::{Group, Stage, secret};
use crate::model::{Config, Error, ExpertTable, Network, Peer, Placement, Result};
use crate::network::{self, Relay};
use crate::path::{GpuUser, Machine, Tuning, packet_offer, share_of_sms};
use crate::system::{info, log_level, resolve_switch, resolve_timeout, variable};
use crate::window::{Obstacle, WindowKind, Windows, asks_for_host, regroup};

/// Processes of different machines or containers can have the same id.
static PROCESS_SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// How long a rank whose own timeout is unusable waits to tell the others so.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
struct Proposal {
    /// The values of [`fields`].
    values: Vec<String>,
    user: Option<GpuUser>,
    gpu: Option<GpuId>,
    device_name: String,
    allows_tma: bool,
    host_windows: Option<Obstacle>,
    /// Only rank 0's is used.
    salt: u32,
}

/// What a rank would choose, of the things that all must choose alike.
#[derive(Serialize, Deserialize)]
struct Offer {
    outbox_bytes: Option<u32>,
    packet_tokens: u32,
}

pub fn join(group: &Group, device: &Device, config: &Config) -> Result<Arc<Endpoint>> {
    let timeout = resolve_timeout(config.timeout);
    let stage = Stage {
        group,
        timeout: timeout.clone().unwrap_or(FALLBACK_TIMEOUT),
    };

    let group = regroup(&stage, device, config.host_windows)?;
    let topology = config.nodes_in(group.topology())?.into_owned();
    let group = &group.with_nodes(topology.clone());
    let (stage, rank) = (Stage { group, ..stage }, group.rank());

    let network = network::choose(config, group, device);
    let file = TuningFile::named(config);
    let read = file.as_ref().map_err(Error::clone);
    let proposal = (timeout.and(read).and(network.clone()))
        .and_then(|network| propose(group, device, config, network));
    let (_, proposals) = stage.share(proposal, Proposal::clone)?;
    let network = network?;
    check_agreement(&fields(device, config, network), &proposals)?;

    let (file, hardware) = (file?, hardware(&proposals, rank));
    let tuning = file.as_ref().map_or(Tuning::DEFAULT, |it| it.1);
    if let Some((file, _)) = file.filter(|_| topology.local_rank(rank) == 0) {
        file.warn_unless_for(&hardware);
    }
    let report_bytes = PlanLimits::new(config, &topology, rank).size_bytes();
    let new = |runner| {
        Backend::new(
            device,
            runner,
            [config.tracks, topology.ranks(), report_bytes],
        )
    };
    let backend = runner(device, &proposals, rank, &tuning).and_then(new);
    let backend = backend.and_then(|backend| {
        // NVML cannot be asked about the GPUs of other hosts, but a domain is all NVLink.
        let in_doubt = if group.spans_hosts() {
            &[]
        } else {
            stage.neighbours()
        };
        let gpus = in_doubt.iter().filter_map(|&rank| proposals[rank].gpu);
        Ok((
            backend,
            packets::obstacle(device, proposals[rank].gpu, gpus)?,
        ))
    });
    let offer = |(backend, obstacle): &(Backend, Option<_>)| Offer {
        outbox_bytes: backend.gpu().map(|gpu| gpu.outbox_bytes(&tuning)),
        packet_tokens: obstacle.map_or(packet_offer(backend.gpu(), &tuning), |_| 0),
    };
    let ((mut backend, no_packets), offers) = stage.share(backend, offer)?;
    let (offsets, window_bytes) = config.offsets(&topology, rank)?;
    let obstacles = Vec::from_iter(proposals.iter().map(|proposal| proposal.host_windows));
    let mut windows = Windows::map(&stage, device, offsets.bytes, obstacles)?;
    let mut views = stage.finish(windows.prepare(device, config, (&topology, rank), &offsets))?;

    if let Runner::Cpu(doorbells) = &mut backend.runner {
        // SAFETY: these bytes of a new window are zeros and the bell's alone, and the rank holds the
        // windows for as long as any step runs.
        let doorbell = |&window: &u64| unsafe { cpu::Doorbell::at(window, offsets.doorbell) };
        *doorbells = windows.addresses.iter().map(doorbell).collect();
    }
    let (backend, spans_nodes) = (Arc::new(backend), topology.nodes() > 1);
    let timeout = match spans_nodes {
        true => network::backstop(stage.timeout),
        false => stage.timeout,
    };
    for (track, window) in views.iter_mut().enumerate() {
        window.timeout_ns = timeout.as_nanos() as u64;
        backend.attach(track, window);
    }
    let (extent, kind) = (offsets.extent(config), windows.kind);
    let relay =
        spans_nodes.then(|| Relay::connect(&stage, device, config, &backend, extent, network));
    let relay = relay.transpose()?;
    let machine = Machine {
        ranks: topology.ranks() as u32,
        nodes: topology.nodes() as u32,
        dead_ranks: config.dead_ranks,
        network,
        outbox_bytes: offers.iter().filter_map(|it| it.outbox_bytes).max(),
        packet_tokens: match kind == WindowKind::Host && *device != Device::Cpu {
            true => 0,
            false => offers.iter().map(|it| it.packet_tokens).min().unwrap_or(0),
        },
        gpu: backend.gpu(),
    };
    let own = Arc::new(RankResources {
        relay,
        _monitor: stage.finish(Monitor::start(rank, &backend, group.processes()))?,
        windows,
        backend,
        taken: Mutex::new(vec![false; config.tracks]),
        ends: Mutex::default(),
    });
    let rings = match views[0].has_rings() {
        true => format!(
            " Rows stream through it, {} tokens at a time.",
            views[0].ring_tokens
        ),
        false => String::new(),
    };
    info(format_args!(
        "rank {rank} of {}, on node {} of {}, has a window of {:.1} MB in {kind} memory.{rings}",
        machine.ranks,
        topology.node_of(rank),
        machine.nodes,
        window_bytes as f64 / 1e6
    ));
    if let Some(reason) = no_packets {
        info(format_args!(
            "rank {rank} keeps latency mode from using packets: {reason}."
        ));
    }
    let placement = Placement::contiguous(config.experts, topology.ranks())?;
    Ok(Arc::new(Endpoint {
        placement: SharedPlacement::new(ExpertTable::new(&placement, config)?, rank, config.tracks),
        config: config.clone(),
        offsets,
        topology,
        processes: group.processes().clone(),
        _process: share_resources(&stage, &own)?,
        own,
        views,
        window_bytes,
        machine,
        tuning,
        hardware,
        salt: proposals[0].salt,
    }))
}

/// What ranks must agree on, by name.
fn fields(
    device: &Device,
    config: &Config,
    network: Option<Network>,
) -> Vec<(&'static str, String)> {
    let is_cpu = *device == Device::Cpu;
    let backend = if is_cpu { "cpu" } else { "cuda" };
    let network = network.map_or("none".to_owned(), |network| network.to_string());
    [
        config.agreed(),
        vec![("back end", backend.to_owned()), ("network", network)],
    ]
    .concat()
}

fn propose(
    group: &Group,
    device: &Device,
    config: &Config,
    network: Option<Network>,
) -> Result<Proposal> {
    let topology = group.topology();
    config.check_on(topology, group.rank())?;
    config.offsets(topology, group.rank())?;
    log_level()?;
    let mut host_windows = asks_for_host(config.host_windows)?.then_some(Obstacle::Asked);
    let allows_tma = resolve_switch(config.bulk_copies, "FERRY_BULK_COPIES", true)?;
    let user = match device {
        Device::Cpu => None,
        Device::Cuda(stream) => {
            // This compiles any missing kernels, before the first wait for a peer.
            Device::cuda_count()?;
            if !group.is_threads() && !can_export(stream.context()) {
                host_windows = Some(Obstacle::CannotExport);
            }
            let gpu_sms = (stream.context()).attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
            Some(GpuUser {
                node: topology.node_of(group.rank()),
                process: PROCESS_SEED.hash_one(std::process::id()),
                gpu: stream.context().ordinal(),
                gpu_sms: gpu_sms.doing("counting SMs")? as usize,
                stream: stream.cu_stream().addr(),
                tracks: config.tracks,
                sms: config.sms,
            })
        }
    };
    Ok(Proposal {
        values: (fields(device, config, network)
            .into_iter()
            .map(|(_, value)| value))
        .collect(),
        user,
        gpu: match device {
            Device::Cuda(stream) => Some(GpuId::of(stream.context())?),
            Device::Cpu => None,
        },
        device_name: match device {
            Device::Cuda(stream) => stream.context().name().doing("asking for the GPU's name")?,
            Device::Cpu => "CPU".to_owned(),
        },
        allows_tma,
        host_windows,
        salt: u32::from_ne_bytes(secret()?),
    })
}

fn hardware(proposals: &[Proposal], rank: usize) -> String {
    let Proposal {
        gpu, device_name, ..
    } = &proposals[rank];
    match proposals
        .iter()
        .filter(|it| gpu.is_some() && it.gpu == *gpu)
        .count()
    {
        0 | 1 => device_name.clone(),
        _ => format!("{device_name}, shared by ranks"),
    }
}

fn check_agreement(fields: &[(&'static str, String)], proposals: &[Proposal]) -> Result<()> {
    for (rank, proposal) in proposals.iter().enumerate() {
        let pairs = proposals[0].values.iter().zip(&proposal.values);
        let mut named = fields.iter().zip(pairs);
        if let Some(((field, _), (first, other))) = named.find(|(_, (first, other))| first != other)
        {
            return Err(Error::Disagree {
                field,
                first: first.clone(),
                rank,
                other: other.clone(),
                peer: Peer::default(),
            });
        }
    }
    Ok(())
}

fn runner(device: &Device, proposals: &[Proposal], rank: usize, tuning: &Tuning) -> Result<Runner> {
    let (Device::Cuda(stream), Some(own)) = (device, proposals[rank].user) else {
        return Ok(Runner::Cpu(Vec::new()));
    };
    let users = Vec::from_iter(proposals.iter().filter_map(|proposal| proposal.user));
    let queues = variable("CUDA_DEVICE_MAX_CONNECTIONS").and_then(|text| text.parse().ok());
    let sms = share_of_sms(&users, own, queues, tuning)?;
    Launcher::new(stream.context(), sms, proposals[rank].allows_tma).map(Runner::Cuda)
}

/// Threads all get the first one's resources, and a process gets its own.
fn share_resources(stage: &Stage, own: &Arc<RankResources>) -> Result<Arc<ProcessResources>> {
    let (group, timeout) = (stage.group, stage.timeout);
    let ranks = group.share_objects(own.clone(), timeout)?;
    // Dropping them waits for every rank's work, so no rank makes any that it discards.
    let resources = Arc::ptr_eq(&ranks[0], own).then(|| {
        Arc::new(ProcessResources {
            ranks,
            has_outside_peers: !group.is_threads(),
        })
    });
    let first = group.share_objects(resources, timeout)?.swap_remove(0);
    Ok(first.expect("the first rank makes the resources"))
}
