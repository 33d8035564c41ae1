//! Memory that calls read and write: the caller's own, or ferry's, on either back end.

mod allocation;
mod grid;
mod hold;
mod pinned;
mod pool;
mod storage;
mod tensor;
mod transfer;
mod view;

pub(crate) use allocation::{Allocation, require_host_memory};
pub(crate) use grid::Grid;
pub(crate) use hold::Hold;
pub(crate) use pinned::Pinned;
pub(crate) use pool::Pool;
pub use storage::{Storage, StorageMut};
pub use tensor::Tensor;
pub(crate) use transfer::{download, upload, zero};
pub use view::{View, ViewMut};
