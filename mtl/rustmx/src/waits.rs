//! Waits for any of several requests, and waits with a time limit.

use std::time::{Duration, Instant};

use crate::{Completion, Endpoint, Failure, Request};

impl Endpoint {
    /// Makes progress until one of the operations ends, removes its request, and returns the index that it had and its
    /// result. If several have ended, it takes the first. It returns `None` if there are no requests.
    ///
    /// ```
    /// # let mut settings = rustmx::Settings::default();
    /// # settings.set("transports", "self")?;
    /// # let mut endpoint = rustmx::Endpoint::open(&settings, 0, 1)?;
    /// let mut requests = vec![endpoint.receive(None, Some(1), vec![0; 8]), endpoint.send(0, 1, b"hello".into())];
    /// while let Some((_index, result)) = endpoint.wait_any(&mut requests) {
    ///     assert_eq!(result?.message(), b"hello");
    /// }
    /// # Ok::<(), rustmx::Error>(())
    /// ```
    ///
    /// # Panics
    /// If a request is another endpoint's.
    pub fn wait_any(&mut self, requests: &mut Vec<Request>) -> Option<(usize, Result<Completion, Failure>)> {
        let index = self.first_to_end(requests.iter(), None)?;
        Some((index, self.wait(requests.remove(index))))
    }

    /// Makes progress for up to `timeout`, and says whether [`wait`](Self::wait) would now return at once. If not, the
    /// operation goes on: wait again, or [`cancel`](Self::cancel) it.
    ///
    /// # Panics
    /// If the request is another endpoint's.
    #[must_use = "only `wait` gives the result"]
    pub fn wait_timeout(&mut self, request: &Request, timeout: Duration) -> bool {
        self.wait_any_timeout(std::slice::from_ref(request), timeout).is_some()
    }

    /// Makes progress for up to `timeout`, and returns the index of the first request for which [`wait`](Self::wait)
    /// would now return at once.
    ///
    /// # Panics
    /// If a request is another endpoint's.
    #[must_use = "only `wait` gives the result"]
    pub fn wait_any_timeout(&mut self, requests: &[Request], timeout: Duration) -> Option<usize> {
        self.first_to_end(requests.iter(), Some(timeout))
    }

    /// `None` if there are no requests, or the time runs out. It polls at least once before it gives up.
    pub(crate) fn first_to_end<'a>(
        &mut self,
        requests: impl ExactSizeIterator<Item = &'a Request> + Clone,
        timeout: Option<Duration>,
    ) -> Option<usize> {
        if requests.len() == 0 {
            return None;
        }
        // A time too far off to represent never comes.
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut polled = false;
        self.poll_until(|endpoint| {
            let ended = requests.clone().position(|request| endpoint.has_ended(request));
            let is_late = std::mem::replace(&mut polled, true) && deadline.is_some_and(|end| Instant::now() >= end);
            (ended.is_some() || is_late).then_some(ended)
        })
    }
}
