//! Where a rank runs: the CPU, or a stream of the CUDA driver with ferry's kernels loaded.

mod driver;
mod gpu_id;
mod host_driver;
pub mod kernels;
mod nvlink;
pub mod support;

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;

pub use driver::{
    Context, can_export, enable_peer_access, location, orders_rdma_writes, pci_address,
};
pub use gpu_id::GpuId;
pub use nvlink::{Clique, is_same_or_linked};

use crate::model::Result;

/// Where a rank's memory lives and its calls run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The calling thread. A call has finished when it returns.
    Cpu,
    /// A CUDA stream. A call is queued when it returns.
    Cuda(Arc<CudaStream>),
}

impl Device {
    /// The number of visible GPUs, at least one, or what keeps ferry from using CUDA.
    ///
    /// If a GPU needs kernels from NVRTC and they are not in the cache, the first call takes seconds.
    pub fn cuda_count() -> Result<usize> {
        driver::count()
    }

    /// A new stream in the primary context of GPU `ordinal`.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        driver::new_stream(ordinal).map(Self::Cuda)
    }

    /// Borrows a `CUstream` of the context that is current on this thread.
    ///
    /// # Safety
    /// The stream and the context must outlive everything that is made with this device. Ranks
    /// that are threads own their windows together, so the context must outlive the exchanges of all.
    pub unsafe fn from_raw_stream(stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller keeps both alive.
        unsafe { driver::borrow_stream(stream) }.map(Self::Cuda)
    }

    /// The same device, for memory that may be freed after a borrowed stream has gone.
    pub(crate) fn lasting(&self) -> Self {
        match self {
            Self::Cpu => Self::Cpu,
            Self::Cuda(stream) => Self::Cuda(stream.context().default_stream()),
        }
    }

    pub(crate) fn is_capturing(&self) -> bool {
        let Self::Cuda(stream) = self else {
            return false;
        };
        stream
            .capture_status()
            .is_ok_and(|status| status != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Waits for all that is queued here. [`Exchange::synchronize`](crate::Exchange::synchronize)
    /// also reports what the calls found.
    pub fn synchronize(&self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda(stream) => stream.synchronize().doing("waiting for the stream"),
        }
    }
}
