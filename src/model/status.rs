//! What a track's steps tell the host while they run.

use std::sync::atomic::{AtomicI64, AtomicU64};

use crate::model::abi::Status;

/// [`Status`], field for field.
#[derive(Default)]
#[repr(C)]
pub struct LiveStatus {
    pub failure: AtomicU64,
    pub bad_token: AtomicU64,
    pub bad_id: AtomicI64,
    pub reported: AtomicU64,
    pub begun: AtomicU64,
    pub landed: AtomicU64,
    pub refusals: AtomicU64,
    pub form: AtomicU64,
    pub shape: AtomicU64,
    pub window_shape: AtomicU64,
    pub withdrawal: AtomicU64,
    pub streamed: AtomicU64,
}
const _: () = assert!(size_of::<LiveStatus>() == size_of::<Status>());
