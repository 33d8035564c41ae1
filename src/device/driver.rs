//! The driver, its contexts and its streams.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use crate::model::{Error, Result, invalid, require};

/// Says what a driver error interrupted.
pub trait Context<T> {
    fn doing(self, doing: &'static str) -> Result<T>;
}

impl<T> Context<T> for Result<T, DriverError> {
    fn doing(self, doing: &'static str) -> Result<T> {
        self.map_err(|source| Error::Cuda { doing, source })
    }
}

/// The context's GPU, as a place for memory.
pub fn location(context: &CudaContext) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int;
    // SAFETY: a location is a kind and an id in every version of CUDA, but the id's field has
    // different names in their bindings.
    unsafe { std::mem::transmute([kind, context.cu_device()]) }
}

/// cudarc panics if it has to load a driver that is not there.
#[cfg(feature = "cuda-defaults")]
pub fn driver_is_present() -> bool {
    super::host_driver::load();
    // SAFETY: this loads the system's CUDA driver, as any use of it would.
    unsafe { sys::is_culib_present() }
}

/// The application has chosen how cudarc reaches the driver, so only the loader can say.
#[cfg(not(feature = "cuda-defaults"))]
pub fn driver_is_present() -> bool {
    super::host_driver::load();
    // SAFETY: this loads the system's CUDA driver, as any use of it would.
    unsafe { libloading::Library::new("libcuda.so.1") }.is_ok()
}

pub fn count() -> Result<usize> {
    let gpus = count_gpus()?;
    super::kernels::image::check().map(|()| gpus)
}

pub fn count_gpus() -> Result<usize> {
    if !driver_is_present() {
        return Err(Error::NoCuda(
            "the NVIDIA driver's libcuda.so.1 was not found.\n\
             Install the driver or, in a container, pass the GPU in."
                .to_owned(),
        ));
    }
    match CudaContext::device_count() {
        Ok(gpus) if gpus > 0 => Ok(gpus as usize),
        Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Err(Error::NoCuda(
            "the driver sees no GPU.\nCheck nvidia-smi and CUDA_VISIBLE_DEVICES.".to_owned(),
        )),
        Err(error) => Err(Error::NoCuda(format!("the driver did not start: {error}"))),
    }
}

pub fn new_stream(ordinal: usize) -> Result<Arc<CudaStream>> {
    let gpus = count()?;
    require!(
        ordinal < gpus,
        "there is no GPU {ordinal}: the driver sees {gpus}."
    );
    let context = CudaContext::new(ordinal).doing("opening the GPU")?;
    // While it tracks events, cudarc waits for the whole GPU before a context's first stream. A
    // kernel there may be waiting for this rank.
    // SAFETY: nothing else has this `CudaContext` yet, so it has no slices to track.
    let stream = unsafe {
        context.disable_event_tracking();
        let stream = context.new_stream();
        context.enable_event_tracking();
        stream
    };
    stream.doing("making a stream")
}

/// # Safety
/// The stream and the current context must outlive the result.
pub unsafe fn borrow_stream(stream: *mut c_void) -> Result<Arc<CudaStream>> {
    count()?;
    let current = result::ctx::get_current().doing("asking for the current context")?;
    let current = current.ok_or_else(|| invalid!("this thread has no CUDA context."))?;
    let mut ordinal = 0;
    // SAFETY: the pointer is valid, and the caller keeps the context and the stream alive.
    unsafe {
        sys::cuCtxGetDevice(&mut ordinal)
            .result()
            .doing("asking for the current GPU")?;
        let context = CudaContext::from_raw_context(ordinal as usize, ordinal, current)
            .doing("borrowing the context")?;
        // cudarc would destroy the context with its last reference.
        std::mem::forget(context.clone());
        Ok(context.wrap_borrowed_stream(stream.cast()))
    }
}

/// Lets kernels in `own` use the memory of `peer`, and says whether they can.
pub fn enable_peer_access(own: &CudaContext, peer: &CudaContext) -> Result<bool> {
    if own == peer {
        return Ok(true);
    }
    own.bind_to_thread().doing("enabling peer access")?;
    // SAFETY: both contexts are alive.
    match unsafe { sys::cuCtxEnablePeerAccess(peer.cu_ctx(), 0) } {
        CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(true),
        CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED | CUresult::CUDA_ERROR_TOO_MANY_PEERS => {
            Ok(false)
        }
        outcome => outcome
            .result()
            .map(|()| true)
            .doing("enabling peer access"),
    }
}

/// Whether the context's GPU can hand its memory to other processes.
pub fn can_export(context: &CudaContext) -> bool {
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as EXPORTS;
    context
        .attribute(EXPORTS)
        .is_ok_and(|supported| supported != 0)
}

/// Where the context's GPU is, as Linux names it.
pub fn pci_address(context: &CudaContext) -> Result<String> {
    let mut text = [0u8; 32];
    // SAFETY: there is room for so many bytes.
    let asked =
        unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, context.cu_device()) };
    asked.result().doing("asking for the GPU's PCI address")?;
    Ok(String::from_utf8_lossy(&text)
        .trim_end_matches('\0')
        .to_lowercase())
}

/// Whether kernels see what a network card has written to the context's GPU, in order and with no flush.
pub fn orders_rdma_writes(context: &CudaContext) -> bool {
    use sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as OWNER;
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING as ORDERING;
    context
        .attribute(ORDERING)
        .is_ok_and(|ordering| ordering >= OWNER as i32)
}
