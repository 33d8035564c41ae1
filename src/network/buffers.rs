//! The memory of one track's messages.

use std::sync::atomic::AtomicU64;

use super::messages::MessageLayout;
use crate::device::Device;
use crate::group::Group;
use crate::memory::{self, Allocation, Pinned, require_host_memory};
use crate::model::Result;
use crate::model::abi::{Ptr, SwapRequest};
use crate::window::Extent;

const WHAT: &str = "the buffers between nodes";

/// What a GPU's transport needs of them.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub request: bool,
    /// The network cannot reach the GPU's memory, so the kernels write and read the messages in the host's.
    pub staging: bool,
}

pub struct Buffers {
    pub layout: MessageLayout,
    pub bytes_sent: AtomicU64,
    _on_device: Vec<Allocation>,
    _pinned: Vec<Pinned>,
}

impl Buffers {
    pub fn new(group: &Group, device: &Device, extent: Extent, needs: Needs) -> Result<Self> {
        let (topology, rank) = (group.topology(), group.rank());
        let (mut on_device, mut pinned) = (Vec::new(), Vec::new());
        // Padding is sent, so all of it starts as zeros.
        let mut allocate = |bytes: usize, on_host| -> Result<u64> {
            if let (Device::Cuda(stream), true) = (device, on_host) {
                require_host_memory(bytes, WHAT)?;
                pinned.push(Pinned::new(stream.context(), bytes, WHAT)?);
                return Ok(pinned[pinned.len() - 1].address);
            }
            on_device.push(Allocation::shared(&device.lasting(), bytes, WHAT)?);
            let address = on_device[on_device.len() - 1].address;
            // SAFETY: the allocation is new.
            unsafe { memory::zero(device, address, bytes) }.map(|()| address)
        };
        let sizes = MessageLayout::new(topology, rank, extent, [0; 2]);
        let private = allocate(sizes.private_bytes, false)?;
        let travelling = allocate(sizes.buffers.end as usize, needs.staging)?;
        let mut layout = MessageLayout::new(topology, rank, extent, [private, travelling]);
        if needs.request {
            let bytes = size_of::<SwapRequest>() + 4 * layout.partners().len();
            layout.parts.request = Ptr::new(allocate(bytes, true)?);
        }
        let relayed = Vec::from_iter(topology.relayed(rank).iter().map(|&rank| rank as u32));
        // SAFETY: there is room for each relayed rank.
        unsafe {
            memory::upload(
                device,
                layout.parts.relayed.0,
                bytemuck::cast_slice(&relayed),
            )
        }?;
        device.synchronize()?;
        Ok(Self {
            layout,
            bytes_sent: AtomicU64::new(0),
            _on_device: on_device,
            _pinned: pinned,
        })
    }
}
