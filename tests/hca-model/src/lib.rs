//! The part of the card model that is preloaded into each process. It only carries the uverbs system calls
//! to the card, which is the `hca-model` program. See `docs/contributing/hca-model.md`.

#[allow(dead_code, unused_imports, reason = "the card uses the rest")]
mod abi;
mod message;
mod preload {
    mod calls;
    mod hooks;
    mod link;
}
