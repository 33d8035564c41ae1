//! Windows of processes, which pass them to each other as descriptors. The memory has no name in any
//! file system: only those who are handed one can map it, and it ends with the last of them.

mod descriptor_socket;
mod registered;
mod shared_memory;

use std::os::fd::{AsFd, OwnedFd};

use serde::{Deserialize, Serialize};

use super::exported::Exported;
use super::{Attempt, Mapping, Obstacle, Stage, WindowKind, Windows};
use crate::device::Device;
use crate::device::GpuId;
use crate::model::{Error, Result, system};
use crate::system::Deadline;
use descriptor_socket::{Address, DescriptorSocket};
use registered::Registered;
use shared_memory::SharedMemory;

/// What a rank tells the others about its window.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct WindowInfo {
    socket: Address,
    /// Where the window lies and its size there, unless that is host memory.
    gpu: Option<(GpuId, usize)>,
}

struct Own {
    mapping: Mapping,
    descriptor: OwnedFd,
    socket: DescriptorSocket,
    gpu: Option<(GpuId, usize)>,
}

pub fn map(stage: &Stage, device: &Device, bytes: usize, mut windows: Windows) -> Attempt {
    let rank = stage.group.rank();
    let (own, infos) = stage.share(allocate(device, bytes, windows.kind), |own| WindowInfo {
        socket: own.socket.address,
        gpu: own.gpu,
    })?;
    windows.insert(rank, own.mapping);

    let others = stage.neighbours().iter().filter(|&&other| other != rank);
    let others: Vec<_> = others.map(|&other| (other, infos[other].socket)).collect();
    let deadline = Deadline::after(stage.timeout);
    let descriptors = (own.socket).swap(rank, own.descriptor.as_fd(), &others, deadline);
    // A closed socket tells the others not to wait for this rank, so only a failure closes it early.
    let _socket = descriptors.is_ok().then_some(own.socket);
    let reach = || {
        for (other, descriptor) in descriptors? {
            match import(device, &descriptor, other, &infos[other])? {
                Ok(mapping) => windows.insert(other, mapping),
                Err(obstacle) => return Ok(Some(obstacle)),
            }
        }
        Ok(None)
    };
    let (_, obstacles) = stage.share(reach(), |&obstacle| obstacle)?;
    Ok((windows, obstacles))
}

fn allocate(device: &Device, bytes: usize, kind: WindowKind) -> Result<Own> {
    let (mapping, descriptor, gpu) = match device {
        Device::Cuda(stream) if kind == WindowKind::Device => {
            let (memory, descriptor) = Exported::create(stream.context(), bytes)?;
            let gpu = Some((GpuId::of(stream.context())?, memory.bytes));
            (Mapping::new(memory.address, memory), descriptor, gpu)
        }
        _ => {
            let (memory, descriptor) = SharedMemory::create(bytes)?;
            (adopt(device, memory)?, descriptor, None)
        }
    };
    Ok(Own {
        mapping,
        descriptor,
        socket: DescriptorSocket::open()?,
        gpu,
    })
}

/// Maps the window of `peer`, or says why this rank's GPU cannot reach it.
fn import(
    device: &Device,
    descriptor: &OwnedFd,
    peer: usize,
    info: &WindowInfo,
) -> Result<Result<Mapping, Obstacle>> {
    let (Device::Cuda(stream), Some((gpu, bytes))) = (device, info.gpu) else {
        return adopt(device, SharedMemory::map(descriptor)?).map(Ok);
    };
    if gpu.is_out_of_reach(stream.context())? {
        return Ok(Err(Obstacle::NoPeerAccess(peer)));
    }
    let memory = Exported::import(stream.context(), descriptor, bytes)?;
    let mapping = memory.map(|memory| Mapping::new(memory.address, memory));
    Ok(mapping.ok_or(Obstacle::Refused(peer)))
}

/// Lets the device use host memory.
fn adopt(device: &Device, memory: SharedMemory) -> Result<Mapping> {
    let Device::Cuda(stream) = device else {
        return Ok(Mapping::new(memory.address, memory));
    };
    let memory = Registered::new(stream.context(), memory)?;
    Ok(Mapping::new(memory.address, memory))
}

fn failed(doing: &'static str) -> impl Fn(rustix::io::Errno) -> Error {
    move |error| system(doing, error)
}
