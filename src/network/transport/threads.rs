//! A transport for ranks that are threads on the CPU.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::{Transfer, Transport};
use crate::device::Device;
use crate::group::Stage;
use crate::model::abi::Ptr;
use crate::model::{Result, TransportInfo};
use crate::system::lock;

#[derive(Default)]
struct Queues {
    /// By sender.
    messages: HashMap<usize, VecDeque<Vec<u8>>>,
    ended: bool,
}

#[derive(Default)]
struct MessageQueues {
    queues: Mutex<Queues>,
    changed: Condvar,
}

impl MessageQueues {
    fn put(&self, sender: usize, message: Vec<u8>) {
        let mut queues = lock(&self.queues);
        if !queues.ended {
            queues
                .messages
                .entry(sender)
                .or_default()
                .push_back(message);
        }
        self.changed.notify_all();
    }

    /// Waits for a message of `bytes`, or for the end. As on a network, one of another size never
    /// comes.
    fn take(&self, sender: usize, bytes: usize) -> Option<Vec<u8>> {
        let mut queues = lock(&self.queues);
        while !queues.ended {
            let queue = queues.messages.entry(sender).or_default();
            if queue.front().is_some_and(|message| message.len() == bytes) {
                return queue.pop_front();
            }
            queues = (self.changed.wait(queues)).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}

struct Threads {
    rank: usize,
    queues: Vec<Arc<MessageQueues>>,
    info: TransportInfo,
}

pub fn connect(stage: &Stage) -> Result<Arc<dyn Transport>> {
    let own = Arc::<MessageQueues>::default();
    Ok(Arc::new(Threads {
        rank: stage.group.rank(),
        queues: stage.group.share_objects(own, stage.timeout)?,
        info: TransportInfo {
            name: "threads".to_owned(),
            provider: "memory".to_owned(),
            staged: false,
        },
    }))
}

impl Transport for Threads {
    fn info(&self) -> &TransportInfo {
        &self.info
    }

    unsafe fn swap(&self, _: &Device, transfers: &[Transfer], _: &dyn Fn() -> bool) -> Result<()> {
        let memory = |it: &Transfer| (Ptr::<u8>::new(it.address).at(0), it.bytes);
        for send in transfers.iter().filter(|it| it.sends) {
            let (first, bytes) = memory(send);
            // SAFETY: the caller's promise.
            let message = unsafe { std::slice::from_raw_parts(first, bytes) };
            self.queues[send.peer].put(self.rank, message.to_vec());
        }
        for receive in transfers.iter().filter(|it| !it.sends) {
            let (first, bytes) = memory(receive);
            if let Some(message) = self.queues[self.rank].take(receive.peer, bytes) {
                // SAFETY: the caller's promise.
                unsafe { first.copy_from(message.as_ptr(), bytes) };
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn end(&self, _: bool) {
        let own = &self.queues[self.rank];
        lock(&own.queues).ended = true;
        own.changed.notify_all();
    }
}
