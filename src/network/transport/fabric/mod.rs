//! The transport over libfabric, which writes into the peers' memory and sends only real rows.

mod abi;
mod cards;
mod credits;
mod endpoint;
mod library;
mod swap_request;
mod worker;

use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use cudarc::driver::CudaContext;

use super::{Transfer, Transport};
use crate::device::{Device, orders_rdma_writes, pci_address};
use crate::group::Stage;
use crate::model::{Error, Network, Result, TransportInfo, require};
use crate::network::side_stream::spawn;
use crate::network::watchdog::Health;
use crate::network::{Buffers, Needs};
use crate::system::{info, lock, warn_once};
use credits::Credits;
use endpoint::{Address, Endpoint};
pub use library::Library;
use worker::{Card, Request, Worker};

type Running = (Sender<Request>, JoinHandle<()>);

/// What a connection is made of.
struct Parts {
    buffers: Arc<Buffers>,
    health: Arc<Health>,
    gpu: Option<Arc<CudaContext>>,
    /// The buffers lie in that GPU's own memory.
    is_direct: bool,
    /// Where the other ranks reach this one.
    address: IpAddr,
}

/// A rank's cards, before they know their peers.
struct Opened {
    cards: Vec<(Card, Address)>,
    provider: String,
    is_sockets: bool,
}

struct Fabric {
    /// `None` once it has ended.
    worker: Mutex<Option<Running>>,
    parts: Parts,
    info: TransportInfo,
}

/// Every rank must call this. A GPU's messages are staged unless the cards of all can reach their memory.
pub fn connect(
    stage: &Stage,
    device: &Device,
    health: &Arc<Health>,
    allocate: impl Fn(Needs) -> Result<Arc<Buffers>>,
) -> Result<(Arc<Buffers>, Arc<dyn Transport>)> {
    let (rank, address) = (
        health.rank,
        stage.group.addresses(stage.timeout)?.1[health.rank],
    );
    let gpu = match device {
        Device::Cuda(stream) => Some(stream.context().clone()),
        Device::Cpu => None,
    };
    let parts_for = |is_direct: bool| -> Result<Parts> {
        let buffers = allocate(Needs {
            request: gpu.is_some(),
            staging: !is_direct,
        })?;
        Ok(Parts {
            buffers,
            health: health.clone(),
            gpu: gpu.clone(),
            is_direct,
            address,
        })
    };
    let mut parts = parts_for(gpu.is_some())?;
    let mut opened = parts.open(stage);
    let mut obstacle = None;
    if parts.is_direct {
        let own = opened.as_ref().err().map(ToString::to_string);
        let (_, all) = stage.share(Ok(own), Clone::clone)?;
        obstacle = (all.into_iter().enumerate()).find_map(|(rank, error)| Some((rank, error?)));
    }
    if obstacle.is_some() {
        drop((opened, parts));
        parts = parts_for(false)?;
        opened = parts.open(stage);
    }
    if let (
        0,
        Ok(Opened {
            provider,
            is_sockets,
            ..
        }),
        false,
    ) = (rank, &opened, address.is_loopback())
    {
        match (is_sockets, &obstacle) {
            (true, _) => warn_once(
                "sockets",
                &format!(
                    "rank 0 reaches other nodes over {provider}, since libfabric has no RDMA here."
                ),
            ),
            (false, Some((rank, error))) => warn_once(
                "staging",
                &format!(
                    "rows between nodes pass through host memory, which is slower, since {provider} cannot reach that of rank {rank}'s GPU. \
                 That takes libfabric 1.18 or later, built with CUDA, and dma-buf or nvidia-peermem.\n{error}"
                ),
            ),
            (false, None) => {}
        }
    }
    let (worker, provider) = parts.start(stage, opened)?;
    let (name, staged) = (Network::Fabric.to_string(), obstacle.is_some());
    let fabric = Fabric {
        worker: Mutex::new(Some(worker)),
        parts,
        info: TransportInfo {
            name,
            provider,
            staged,
        },
    };
    fabric.warm_up(stage)?;
    Ok((fabric.parts.buffers.clone(), Arc::new(fabric)))
}

impl Parts {
    fn open(&self, stage: &Stage) -> Result<Opened> {
        let (topology, rank, library) = (stage.group.topology(), self.health.rank, Library::get()?);
        // A flush is a call of the driver, which could wait behind the kernel that waits for it.
        require!(
            !self.is_direct || self.gpu.as_deref().is_some_and(orders_rdma_writes),
            "the GPU does not keep a network card's writes in order."
        );
        let (offers, gpu) = (
            library.offers(self.is_direct),
            self.gpu.as_deref().map(pci_address).transpose()?,
        );
        let chosen = offers.choose(
            self.address,
            gpu.as_deref().map(|gpu| (gpu, topology.local_rank(rank))),
        )?;
        let gpu = self
            .gpu
            .as_ref()
            .filter(|_| self.is_direct)
            .map(|gpu| gpu.ordinal());
        let open = |&offer| {
            let credits = Credits::new(
                rank,
                topology.ranks(),
                self.buffers.layout.buffers.clone(),
                self.health.masks,
            );
            // SAFETY: a card keeps its credits, and the worker or these parts the buffers.
            let (endpoint, address) =
                unsafe { Endpoint::open(library, offer, credits.regions(), gpu) }?;
            Ok((Card { endpoint, credits }, address))
        };
        let (cards, provider) = (
            chosen.iter().map(open).collect::<Result<Vec<_>>>()?,
            chosen[0].provider(),
        );
        let ([major, minor], file) = (library.version, library.path.display());
        info(format_args!(
            "rank {rank} reaches other nodes by libfabric {major}.{minor} at {file}, over {} x {provider}.",
            cards.len()
        ));
        Ok(Opened {
            cards,
            provider,
            is_sockets: chosen[0].is_sockets(),
        })
    }

    /// Starts a worker that knows its partners, and says which provider it has. All ranks use as many cards.
    fn start(&self, stage: &Stage, opened: Result<Opened>) -> Result<(Running, String)> {
        let (
            Opened {
                cards, provider, ..
            },
            all,
        ) = stage.share(opened, |it| {
            (
                Vec::from_iter(it.cards.iter().map(|card| card.1.clone())),
                it.provider.clone(),
            )
        })?;
        let join = || {
            if let Some(other) = all.iter().position(|(_, theirs)| *theirs != provider) {
                return Err(Error::Network(format!(
                    "rank {} has libfabric's provider {provider}, and rank {other} has {}.\nSet FI_PROVIDER on every rank.",
                    self.health.rank, all[other].1
                )));
            }
            let count = all
                .iter()
                .map(|(cards, _)| cards.len())
                .fold(cards.len(), usize::min);
            let mut cards = Vec::from_iter(cards.into_iter().take(count).map(|(card, _)| card));
            for (index, card) in cards.iter_mut().enumerate() {
                card.credits.card = [index, count];
                for &peer in self.buffers.layout.partners() {
                    card.endpoint.introduce(peer, &all[peer].0[index])?;
                }
            }
            let worker = Worker {
                cards,
                buffers: self.buffers.clone(),
                health: self.health.clone(),
            };
            let (requests, queue) = mpsc::channel();
            Ok((
                (requests, spawn("ferry fabric", move || worker.run(&queue))?),
                provider,
            ))
        };
        stage.finish(join())
    }
}

impl Fabric {
    /// Two ranks connect when they first meet, which takes both.
    fn warm_up(&self, stage: &Stage) -> Result<()> {
        let answer = self
            .submit(self.parts.buffers.layout.warm_up())
            .recv_timeout(stage.timeout);
        stage.finish(answer.unwrap_or_else(|_| {
            Err(Error::Network(format!(
                "libfabric carried nothing between the nodes within {:?}.\n\
                 Run with FI_LOG_LEVEL=warn, and choose the provider with FI_PROVIDER.",
                stage.timeout
            )))
        }))
    }

    /// No answer comes if the transport ends first.
    fn submit(&self, transfers: Vec<Transfer>) -> Receiver<Result<()>> {
        let (answer, answered) = mpsc::channel();
        if let Some((requests, _)) = &*lock(&self.worker) {
            let _ = requests.send((transfers, answer));
        }
        answered
    }
}

impl Transport for Fabric {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    /// A GPU posts its swaps in host memory instead.
    unsafe fn swap(&self, _: &Device, transfers: &[Transfer], _: &dyn Fn() -> bool) -> Result<()> {
        self.submit(transfers.to_vec()).recv().unwrap_or(Ok(()))
    }

    /// A swap waits for its own end, and so gives its own errors.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn reconnect(&self, stage: &Stage) -> Result<()> {
        self.end(true);
        let (worker, _) = self.parts.start(stage, self.parts.open(stage))?;
        *lock(&self.worker) = Some(worker);
        self.warm_up(stage)
    }

    fn end(&self, _: bool) {
        if let Some((requests, thread)) = lock(&self.worker).take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.end(true);
    }
}
