//! The errors of a CQE or a post, in the same words for both drivers.

use std::fmt;

/// Why a WQE failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NoAnswer,
    Flushed,
    /// The sender gave up a message half way, and will send it again if it can.
    Aborted,
    RemoteAccess,
    RemoteRejection,
    LocalLength,
    LocalProtection,
    /// The provider would not take the WQE, with this error number.
    Refused(i32),
    /// The device or its CQ has died, so nothing more will complete.
    Device,
    Other {
        status: u8,
        vendor: u8,
    },
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match *self {
            Self::NoAnswer => {
                "it does not answer (transport retries exceeded); the process, its node or a link is down"
            }
            Self::Flushed => "the queue pair has stopped and flushed its work",
            Self::Aborted => "it aborted a message",
            Self::RemoteAccess => "it refused a read of its memory (remote access error)",
            Self::RemoteRejection => "its card rejected a request (remote invalid request or operation error)",
            Self::LocalLength => "a packet was longer than its buffer (local length error)",
            Self::LocalProtection => "the card could not reach a buffer (local protection error)",
            Self::Device => "the device has reported a fatal error; see the kernel's log",
            Self::Refused(number) => {
                return write!(formatter, "cannot post a request: {}", std::io::Error::from_raw_os_error(number));
            }
            Self::Other { status, vendor } => {
                return write!(formatter, "a request failed with status {status:#x}, vendor code {vendor:#x}");
            }
        })
    }
}
