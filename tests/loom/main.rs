//! The CPU back end's own source, run by loom in many interleavings and with stale reads.
//!
//! Only `src/system/sync.rs` is replaced. A read or write of a window's rows that no flag orders fails a
//! test, and so does a lost wake-up, since nothing here wakes by the clock.
//!
//! `LOOM_MAX_PREEMPTIONS=3 cargo test --test loom` searches further.

#![allow(
    dead_code,
    unused_imports,
    reason = "the models use only a part of the library's files"
)]

#[path = "../../src/backend"]
mod backend {
    pub mod cpu;
    mod work;
    pub use work::{RelayStep, SendHalf, Work};
}
#[path = "../../src/model/mod.rs"]
mod model;
#[path = "../../src/system"]
mod system {
    mod deadline;
    mod interrupt;
    mod log;
    mod variables;
    pub(crate) use crate::sync;
    pub use {deadline::*, interrupt::*, log::*, variables::*};
}

mod calls;
mod failures;
mod node;
mod packets;
mod rank;
mod rings;
mod sync;
mod turns;
