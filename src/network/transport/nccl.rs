//! The transport between GPUs.

use std::fs;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use nccl_sys::{Communicator, Library, UniqueId};

use super::nccl_options;
use super::{Transfer, Transport};
use crate::device::{Context as _, Device};
use crate::group::Stage;
use crate::model::{Error, Network, Result, TransportInfo};
use crate::network::messages::MessageLayout;
use crate::network::side_stream::SideStream;
use crate::system::{Deadline, info, lock, variable, warn_once};

struct Nccl {
    /// `None` once it has ended.
    communicator: Mutex<Option<Communicator>>,
    context: Arc<CudaContext>,
    info: TransportInfo,
}

/// Not a `From`, which would make nccl-sys a part of ferry's public API.
fn failed(error: nccl_sys::Error) -> Error {
    Error::Network(error.to_string())
}

/// Every rank must call this for each of its `tracks`, with a side stream on its GPU.
pub fn connect(
    stage: &Stage,
    side: &SideStream,
    layout: &MessageLayout,
    tracks: usize,
) -> Result<Arc<dyn Transport>> {
    let (rank, ranks) = (stage.group.rank(), stage.group.ranks());
    let open = || -> Result<_> {
        let library = Library::get().map_err(failed)?;
        let id = (rank == 0)
            .then(|| UniqueId::new(library).map_err(failed))
            .transpose()?;
        Ok((library, id.map(|id| id.0.to_vec())))
    };
    let (provider, proviso) = nccl_options::provider(&variable, has_rdma_device());
    let is_sockets = provider.eq_ignore_ascii_case("socket");
    let ((library, _), reports) = stage.share(open(), |(_, id)| (id.clone(), is_sockets))?;
    let (release, file) = (library.version(), library.found().library.display());
    info(format_args!(
        "rank {rank} reaches other nodes by NCCL {release} at {file}, over {provider}, {proviso}."
    ));
    if let (0, Some(slow)) = (rank, reports.iter().position(|report| report.1)) {
        warn_once("sockets", &format!("rank {slow} {}", nccl_options::SOCKETS));
    }
    let join = || -> Result<Arc<dyn Transport>> {
        let (Device::Cuda(stream), Some(Ok(id))) = (
            side.device(),
            reports[0].0.as_deref().map(TryInto::try_into),
        ) else {
            return Err(Error::Network("rank 0 sent no NCCL id.".to_owned()));
        };
        let context = stream.context().clone();
        context.bind_to_thread().doing("connecting NCCL")?;
        let timeout = crate::network::backstop(stage.timeout);
        let options = nccl_options::choose(library.version(), stage.group.topology(), tracks);
        let communicator =
            Communicator::connect(library, &UniqueId(id), rank, ranks, options, timeout)
                .map_err(failed)?;
        // By now NCCL has copied nccl.conf into the environment.
        for (name, warning) in nccl_options::ignored(options, library.version()) {
            if rank == 0 && variable(name).is_none() {
                warn_once(name, &warning);
            }
        }
        let nccl = Nccl {
            communicator: Mutex::new(Some(communicator)),
            info: TransportInfo {
                name: Network::Nccl.to_string(),
                provider,
                staged: is_sockets,
            },
            context,
        };
        nccl.warm_up(side, layout, Deadline::after(stage.timeout))?;
        Ok(Arc::new(nccl))
    };
    stage.finish(join())
}

#[rustfmt::skip]
fn for_nccl(&Transfer { sends, peer, address, bytes, .. }: &Transfer) -> nccl_sys::Transfer {
    match sends {
        true => nccl_sys::Transfer::Send { peer, address, bytes },
        false => nccl_sys::Transfer::Receive { peer, address, bytes },
    }
}

/// InfiniBand, RoCE and EFA are of the first class, and Slingshot of the second.
fn has_rdma_device() -> bool {
    let is_filled = |class| fs::read_dir(class).is_ok_and(|mut devices| devices.next().is_some());
    ["/sys/class/infiniband", "/sys/class/cxi"]
        .into_iter()
        .any(is_filled)
}

impl Nccl {
    /// NCCL connects two ranks when they first meet, which must not happen in a call or a graph.
    fn warm_up(&self, side: &SideStream, layout: &MessageLayout, deadline: Deadline) -> Result<()> {
        // SAFETY: no call uses the buffers yet. On an error `self` is dropped first, which aborts.
        unsafe { self.swap(&side.device(), &layout.warm_up(), &|| false) }?;
        if side.wait_unless(|| deadline.has_passed() || self.check().is_err())? {
            return Ok(());
        }
        self.check()?;
        Err(Error::Network(format!(
            "NCCL carried nothing between the nodes within {:?}.\n\
             Run with NCCL_DEBUG=INFO, and choose the interface with NCCL_SOCKET_IFNAME.",
            deadline.timeout
        )))
    }
}

impl Transport for Nccl {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    unsafe fn swap(
        &self,
        side: &Device,
        transfers: &[Transfer],
        has_failed: &dyn Fn() -> bool,
    ) -> Result<()> {
        if let (Device::Cuda(stream), Some(communicator)) = (side, &mut *lock(&self.communicator)) {
            self.context.bind_to_thread().doing("calling NCCL")?;
            let transfers = &Vec::from_iter(transfers.iter().map(for_nccl));
            // SAFETY: the caller's promise, and the stream is on the communicator's GPU.
            unsafe {
                communicator.send_and_receive(transfers, stream.cu_stream().cast(), has_failed)
            }
            .map_err(failed)?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        // A thread that holds the lock is checking for itself.
        if let Ok(Some(communicator)) = self.communicator.try_lock().as_deref_mut() {
            communicator.check().map_err(failed)?;
        }
        Ok(())
    }

    fn end(&self, abort: bool) {
        let communicator = lock(&self.communicator).take();
        let _ = self.context.bind_to_thread();
        // Dropping a communicator aborts it, and so does failing to close it.
        if let Some(communicator) = communicator.filter(|_| !abort) {
            let _ = communicator.close();
        }
    }
}
