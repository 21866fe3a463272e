//! Blocking sends and receives of typed slices.

use crate::{Element, Endpoint, Error, Status, element};

impl Endpoint {
    /// Sends `data` straight from where it lies, and returns when it may be reused. As with `MPI_Send`, that may be
    /// only once the message has been received, so two ranks that send to each other should use a [`scope`](Self::scope).
    ///
    /// # Errors
    /// If an argument is wrong, or the peer fails.
    pub fn send_slice<T: Element>(&mut self, to: u32, tag: u32, data: &[T]) -> Result<(), Error> {
        self.scope(|scope| {
            let send = scope.send(to, tag, data);
            scope.wait(send).map(drop)
        })
    }

    /// Receives a message into the start of `buffer`. `None` matches any rank, or any tag. [`Status::count`] says how
    /// many elements came.
    ///
    /// # Errors
    /// If an argument is wrong, the message is too long or no whole number of elements, or the peer fails.
    pub fn receive_into<T: Element>(
        &mut self,
        from: Option<u32>,
        tag: Option<u32>,
        buffer: &mut [T],
    ) -> Result<Status, Error> {
        self.scope(|scope| {
            let receive = scope.receive(from, tag, buffer);
            scope.wait(receive).map(|(_, status)| status)
        })
    }

    /// Receives a message of any length into a new vector.
    ///
    /// ```
    /// # let mut settings = rustmx::Settings::default();
    /// # settings.set("transports", "self")?;
    /// # let mut endpoint = rustmx::Endpoint::open(&settings, 0, 1)?;
    /// endpoint.send_slice(0, 7, &[1.5, 2.5])?;
    /// let (values, status) = endpoint.receive_vec::<f64>(None, None)?;
    /// assert_eq!((values, status.tag), (vec![1.5, 2.5], 7));
    /// # Ok::<(), rustmx::Error>(())
    /// ```
    ///
    /// # Errors
    /// If an argument is wrong or the peer fails. Also if the message is no whole number of elements, or there is no
    /// memory for it; it then stays to be received.
    pub fn receive_vec<T: Element>(&mut self, from: Option<u32>, tag: Option<u32>) -> Result<(Vec<T>, Status), Error> {
        let found = self.poll_until(|endpoint| endpoint.queued(from, tag).transpose())?;
        let count = found.count::<T>().ok_or(Error::PartialElement { status: found, element: element::size::<T>() })?;
        let mut values = Vec::new();
        values
            .try_reserve_exact(count)
            .map_err(|_| Error::Unavailable(format!("there is no memory for a message of {} bytes", found.len)))?;
        values.resize_with(count, T::new_zeroed);
        // There has been no progress since it was found, so this takes that very message.
        let status = self.receive_into(Some(found.source), Some(found.tag), &mut values)?;
        Ok((values, status))
    }
}
