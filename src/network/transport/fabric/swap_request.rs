//! The host's side of a GPU's [`SwapRequest`].

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::model::abi::SwapRequest;
use crate::network::Buffers;
use crate::network::messages::sent_bytes;
use crate::network::transport::Transfer;
use crate::path::Messages;

pub struct Reader<'a> {
    buffers: &'a Buffers,
    posted: &'a AtomicU64,
    done: &'a AtomicU64,
    /// The number of the last swap that it has taken.
    taken: u64,
}

impl<'a> Reader<'a> {
    /// It passes over what has been posted so far. There is none for the CPU.
    pub fn new(buffers: &'a Buffers) -> Option<Self> {
        let request = Some(buffers.layout.parts.request)
            .filter(|it| !it.is_null())?
            .at(0);
        // SAFETY: the request lives as long as the buffers, and these words are only used atomically.
        let [posted, done] = unsafe {
            [&raw mut (*request).posted, &raw mut (*request).done]
                .map(|word| AtomicU64::from_ptr(word))
        };
        Some(Self {
            buffers,
            posted,
            done,
            taken: posted.load(Acquire),
        })
    }

    /// The transfers of a swap that has been posted since the last.
    pub fn take(&mut self) -> Option<Vec<Transfer>> {
        let (layout, posted) = (&self.buffers.layout, self.posted.load(Acquire));
        if std::mem::replace(&mut self.taken, posted) == posted {
            return None;
        }
        let request: *const SwapRequest = layout.parts.request.at(0);
        // SAFETY: the GPU writes these again only once this swap is done, and posts none after a failure.
        let transfers = unsafe {
            let rows = std::slice::from_raw_parts(request.add(1).cast(), layout.partners().len());
            layout.transfers(&(*request).swap, Messages::Trimmed, rows)
        };
        self.buffers
            .bytes_sent
            .fetch_add(sent_bytes(&transfers), Relaxed);
        Some(transfers)
    }

    pub fn is_waiting(&self) -> bool {
        self.posted.load(Acquire) > self.done.load(Relaxed)
    }

    /// Lets the GPU go on.
    pub fn answer(&self) {
        self.done.store(self.taken, Release);
    }
}
