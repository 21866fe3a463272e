//! Operations on borrowed slices, which all end before their borrows do.
//!
//! Soundness rests on no destructor of the caller's. The caller never owns the `Scope`, which keeps each request itself,
//! and it cannot reach the endpoint to replace or leak it.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustmx_engine::Mode;
use slab::Slab;
use zerocopy::IntoBytes;

use crate::held::{Loan, Memory};
use crate::{Element, Endpoint, Error, Request, Status, element};

/// Starts operations on slices that are borrowed for `'env`. See [`Endpoint::scope`].
///
/// A method that takes a [`Pending`] panics if that is another scope's.
#[derive(derive_more::Debug)]
pub struct Scope<'endpoint, 'env> {
    endpoint: &'endpoint mut Endpoint,
    #[debug(skip)]
    id: u64,
    /// Those that have not been waited for, each with the size of its elements.
    #[debug(skip)]
    requests: Slab<(Request, usize)>,
    #[debug(skip)]
    invariant: PhantomData<&'env mut &'env ()>,
}

/// Stands for an operation of a [`Scope`], which gives back the slice `B` when it is waited for.
///
/// It may be dropped or forgotten. The scope then waits for the operation at its end.
#[derive(Debug)]
pub struct Pending<B> {
    scope: u64,
    key: usize,
    start: NonNull<u8>,
    /// Makes a slice of that many bytes.
    restore: unsafe fn(NonNull<u8>, usize) -> B,
}

impl Endpoint {
    /// Runs `work`, which may send from and receive into slices that it borrows, with no copy into a buffer of ours.
    ///
    /// If `work` succeeds, the scope then waits for every operation that has not been waited for. If `work` or one of
    /// those fails, or `work` panics, the scope cancels the rest and waits until they have ended. A send that has
    /// reached its peer ends only once that peer makes progress, or fails.
    ///
    /// ```
    /// # let mut settings = rustmx::Settings::default();
    /// # settings.set("transports", "self")?;
    /// # let mut endpoint = rustmx::Endpoint::open(&settings, 0, 1)?;
    /// # let (left, right) = (0, 0);
    /// let (edge, mut halo) = ([1.0, 2.0], [0.0; 2]);
    /// endpoint.scope(|scope| {
    ///     scope.receive(Some(left), Some(0), &mut halo);
    ///     scope.send(right, 0, &edge);
    ///     Ok(())
    /// })?;
    /// assert_eq!(halo, edge);
    /// # Ok::<(), rustmx::Error>(())
    /// ```
    ///
    /// A slice must outlive the scope, even if its operation is forgotten:
    ///
    /// ```compile_fail,E0597
    /// # fn wrong(endpoint: &mut rustmx::Endpoint) -> Result<(), rustmx::Error> {
    /// endpoint.scope(|scope| {
    ///     let mut inside = [0u8; 8];
    ///     std::mem::forget(scope.receive(None, None, &mut inside));
    ///     Ok(())
    /// })
    /// # }
    /// ```
    ///
    /// # Errors
    /// That of `work`, or else that of the first operation to fail among those left to the scope.
    pub fn scope<'env, R>(&mut self, work: impl FnOnce(&mut Scope<'_, 'env>) -> Result<R, Error>) -> Result<R, Error> {
        static SCOPES: AtomicU64 = AtomicU64::new(0);
        let mut scope =
            Scope { endpoint: self, id: SCOPES.fetch_add(1, Relaxed), requests: Slab::new(), invariant: PhantomData };
        let result = work(&mut scope).and_then(|value| scope.finish_all().map(|()| value));
        // Not left to `drop`: if this panicked there, nothing would keep the slices borrowed.
        scope.abandon_all();
        result
    }
}

impl<'env> Scope<'_, 'env> {
    /// Starts to send all of `data`. It may complete before the message is received.
    ///
    /// Like the other calls that start an operation, it never blocks, and leaves any error to the wait.
    pub fn send<T: Element>(&mut self, to: u32, tag: u32, data: &'env [T]) -> Pending<&'env [T]> {
        self.start_send(to, tag, Mode::Standard, data)
    }

    /// Starts a send that completes only once a receive has matched it.
    pub fn send_synchronous<T: Element>(&mut self, to: u32, tag: u32, data: &'env [T]) -> Pending<&'env [T]> {
        self.start_send(to, tag, Mode::Synchronous, data)
    }

    /// Starts to receive a message into the start of `buffer`. `None` matches any rank, or any tag.
    pub fn receive<T: Element>(
        &mut self,
        from: Option<u32>,
        tag: Option<u32>,
        buffer: &'env mut [T],
    ) -> Pending<&'env mut [T]> {
        let bytes = NonNull::from(buffer.as_mut_bytes());
        // SAFETY: the borrow outlasts the scope, which ends the operation. Any bytes are valid elements.
        let request = self.endpoint.start_receive(from, tag, Memory::Lent(unsafe { Loan::new(bytes, true) }));
        // SAFETY: see `wait`.
        self.keep::<T, _>(request, bytes, |start, len| unsafe { elements(start, len).as_mut() })
    }

    /// Makes progress until the operation ends, and returns the part of its slice that holds the message.
    ///
    /// # Errors
    /// If an argument was wrong, the message was too long or no whole number of elements, the peer failed, or the
    /// operation was cancelled.
    pub fn wait<B>(&mut self, pending: Pending<B>) -> Result<(B, Status), Error> {
        let status = self.finish(self.key(&pending))?;
        // SAFETY: the loan has ended, its one `Pending` is used up, and a message that succeeds fits its slice.
        Ok((unsafe { (pending.restore)(pending.start, status.len) }, status))
    }

    /// Like [`Endpoint::wait_any`]: waits for one of the operations, removes it, and returns the index that it had.
    #[expect(clippy::type_complexity, reason = "an index, and what `wait` returns")]
    pub fn wait_any<B>(&mut self, pending: &mut Vec<Pending<B>>) -> Option<(usize, Result<(B, Status), Error>)> {
        let index = self.first_to_end(pending, None)?;
        Some((index, self.wait(pending.remove(index))))
    }

    /// Makes progress for up to `timeout`, and says whether [`wait`](Self::wait) would now return at once. With a
    /// timeout of zero, it polls once.
    #[must_use = "only `wait` gives the result"]
    pub fn wait_timeout<B>(&mut self, pending: &Pending<B>, timeout: Duration) -> bool {
        self.wait_any_timeout(std::slice::from_ref(pending), timeout).is_some()
    }

    /// Makes progress for up to `timeout`, and returns the index of the first operation that has ended.
    #[must_use = "only `wait` gives the result"]
    pub fn wait_any_timeout<B>(&mut self, pending: &[Pending<B>], timeout: Duration) -> Option<usize> {
        self.first_to_end(pending, Some(timeout))
    }

    /// Like [`Endpoint::cancel`]. Wait for the operation afterwards, or the scope ends with [`Error::Cancelled`].
    pub fn cancel<B>(&mut self, pending: &Pending<B>) {
        let key = self.key(pending);
        self.endpoint.cancel(&self.requests[key].0);
    }

    /// Like [`Endpoint::probe`].
    ///
    /// # Errors
    /// If an argument is wrong, or there is no such message and `from` is known to have failed.
    pub fn probe(&mut self, from: Option<u32>, tag: Option<u32>) -> Result<Option<Status>, Error> {
        self.endpoint.probe(from, tag)
    }

    /// Moves all operations along without blocking, and says whether anything happened.
    pub fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }

    fn start_send<T: Element>(&mut self, to: u32, tag: u32, mode: Mode, data: &'env [T]) -> Pending<&'env [T]> {
        let bytes = NonNull::from(data.as_bytes());
        // SAFETY: the borrow outlasts the scope, which ends the operation.
        let request = self.endpoint.start_send(to, tag, mode, Memory::Lent(unsafe { Loan::new(bytes, false) }));
        // SAFETY: see `wait`.
        self.keep::<T, _>(request, bytes, |start, len| unsafe { elements(start, len).as_ref() })
    }

    fn keep<T: Element, B>(
        &mut self,
        request: Request,
        bytes: NonNull<[u8]>,
        restore: fn(NonNull<u8>, usize) -> B,
    ) -> Pending<B> {
        Pending {
            scope: self.id,
            key: self.requests.insert((request, element::size::<T>())),
            start: bytes.cast(),
            restore,
        }
    }

    fn key<B>(&self, pending: &Pending<B>) -> usize {
        assert!(pending.scope == self.id, "the operation belongs to another scope");
        pending.key
    }

    fn first_to_end<B>(&mut self, pending: &[Pending<B>], timeout: Option<Duration>) -> Option<usize> {
        pending.iter().for_each(|pending| _ = self.key(pending));
        self.endpoint.first_to_end(pending.iter().map(|pending| &self.requests[pending.key].0), timeout)
    }

    fn finish(&mut self, key: usize) -> Result<Status, Error> {
        // It stays ours until it has ended, in case progress panics.
        self.endpoint.poll_until(|endpoint| endpoint.has_ended(&self.requests[key].0).then_some(()));
        let (request, element) = self.requests.remove(key);
        let status = self.endpoint.wait(request)?.status;
        if status.len.is_multiple_of(element) { Ok(status) } else { Err(Error::PartialElement { status, element }) }
    }

    /// In the order in which they end, so that a failure is not stuck behind an operation that it has doomed.
    fn finish_all(&mut self) -> Result<(), Error> {
        while !self.requests.is_empty() {
            let ended = self.endpoint.poll_until(|endpoint| {
                let ended = self.requests.iter().filter(|(_, (request, _))| endpoint.has_ended(request));
                Some(ended.map(|(key, _)| key).collect::<Vec<_>>()).filter(|keys| !keys.is_empty())
            });
            ended.into_iter().try_for_each(|key| self.finish(key).map(drop))?;
        }
        Ok(())
    }

    fn abandon_all(&mut self) {
        self.requests.iter().for_each(|(_, (request, _))| self.endpoint.cancel(request));
        while !self.requests.is_empty() {
            _ = self.finish_all();
        }
    }
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        self.abandon_all();
    }
}

fn elements<T: Element>(start: NonNull<u8>, len: usize) -> NonNull<[T]> {
    NonNull::slice_from_raw_parts(start.cast(), len / element::size::<T>())
}
