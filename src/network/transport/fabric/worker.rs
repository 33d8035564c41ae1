//! The thread that makes every call of libfabric, because some providers only move while they are asked.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::credits::Credits;
use super::endpoint::Endpoint;
use super::swap_request::Reader;
use crate::model::Result;
use crate::network::Buffers;
use crate::network::transport::Transfer;
use crate::network::watchdog::Health;

/// After so long with no news, the thread pauses between looks: in a swap of the CPU's, and at any time
/// for a GPU, which cannot wake it.
const EAGER: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(20)];
/// It does so briefly, unless it can be woken and has no swap.
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(10)];

/// Transfers of the host's, and where to say how they went.
pub type Request = (Vec<Transfer>, Sender<Result<()>>);

/// One network card. The endpoint is closed before the memory that it has registered is freed.
pub struct Card {
    pub endpoint: Endpoint,
    pub credits: Credits,
}

pub struct Worker {
    pub cards: Vec<Card>,
    pub buffers: Arc<Buffers>,
    pub health: Arc<Health>,
}

/// Who waits for the present swap.
enum Asker {
    Host(Sender<Result<()>>),
    Gpu,
}

impl Worker {
    /// An answer that is cut short comes only once no write can land.
    pub fn run(mut self, requests: &Receiver<Request>) {
        let mut asker = None;
        let ended = self.serve(requests, &mut asker);
        self.cards.clear();
        let Err(error) = ended else { return };
        // Between swaps an error is the next one's.
        match asker.or_else(|| self.next_asker(requests)) {
            Some(Asker::Host(answer)) => drop(answer.send(Err(error))),
            Some(Asker::Gpu) => self.health.await_verdict(error),
            None => {}
        }
    }

    fn next_asker(&self, requests: &Receiver<Request>) -> Option<Asker> {
        while !Reader::new(&self.buffers).is_some_and(|gpu_swaps| gpu_swaps.is_waiting()) {
            match requests.recv_timeout(PAUSES[1]) {
                Ok((_, answer)) => return Some(Asker::Host(answer)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return None,
            }
        }
        Some(Asker::Gpu)
    }

    fn serve(&mut self, requests: &Receiver<Request>, asker: &mut Option<Asker>) -> Result<()> {
        let (buffers, mut last_news) = (self.buffers.clone(), Instant::now());
        let mut gpu_swaps = Reader::new(&buffers);
        // A rank that was masked has left its last swap unanswered.
        gpu_swaps.iter().for_each(Reader::answer);
        loop {
            if asker.is_none()
                && let Some(transfers) = gpu_swaps.as_mut().and_then(Reader::take)
            {
                (*asker, last_news) = (Some(Asker::Gpu), Instant::now());
                self.begin(&transfers)?;
            }
            if self.advance(asker.is_some())? {
                last_news = Instant::now();
            }
            match asker.take_if(|_| self.cards.iter().all(|card| card.credits.is_idle())) {
                Some(Asker::Host(answer)) => drop(answer.send(Ok(()))),
                Some(Asker::Gpu) => gpu_swaps.iter().for_each(Reader::answer),
                None => {}
            }
            let is_needed = asker.is_some() || gpu_swaps.is_some();
            let pause = match last_news.elapsed() < EAGER[usize::from(gpu_swaps.is_some())] {
                true if is_needed => Duration::ZERO,
                _ => PAUSES[usize::from(!is_needed)],
            };
            match requests.recv_timeout(pause) {
                Ok((transfers, answer)) => {
                    (*asker, last_news) = (Some(Asker::Host(answer)), Instant::now());
                    self.begin(&transfers)?;
                }
                Err(RecvTimeoutError::Timeout) => thread::yield_now(),
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn begin(&mut self, transfers: &[Transfer]) -> Result<()> {
        (self.cards.iter_mut()).try_for_each(|card| card.credits.begin(transfers))
    }

    /// Says whether anything has happened.
    fn advance(&mut self, is_in_swap: bool) -> Result<bool> {
        let (health, mut has_moved) = (&self.health, false);
        for Card { endpoint, credits } in &mut self.cards {
            let partners =
                (self.buffers.layout.partners().iter()).filter(|_| is_in_swap && health.masks);
            partners
                .filter(|&&peer| health.goes_without(peer))
                .for_each(|&peer| credits.give_up(peer));
            // SAFETY: whoever asks for a swap waits for its answer.
            has_moved |= unsafe { credits.advance(endpoint) }?;
        }
        Ok(has_moved)
    }
}
