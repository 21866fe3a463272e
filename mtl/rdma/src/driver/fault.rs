//! The errors of a CQE or a post, in the same words for both drivers.

/// Why a WQE failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("it does not answer (transport retries exceeded); the process, its node or a link is down")]
    NoAnswer,
    #[error("the queue pair has stopped and flushed its work")]
    Flushed,
    /// The sender gave up a message half way, and will send it again if it can.
    #[error("it aborted a message")]
    Aborted,
    #[error("it refused an access to its memory (remote access error)")]
    RemoteAccess,
    #[error("its card rejected a request (remote invalid request or operation error)")]
    RemoteRejection,
    #[error("a packet was longer than its buffer (local length error)")]
    LocalLength,
    #[error("the card could not reach a buffer (local protection error)")]
    LocalProtection,
    /// The provider would not take the WQE, with this error number.
    #[error("cannot post a request: {}", std::io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    /// The device or its CQ has died, so nothing more will complete.
    #[error("the device has reported a fatal error; see the kernel's log")]
    Device,
    #[error("a request failed with status {status:#x}, vendor code {vendor:#x}")]
    Other { status: u8, vendor: u8 },
}
