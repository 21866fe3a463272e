//! Why a call on a window fails. Each text names the cause and the remedy.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Nothing at the target has changed.
    #[error("{0}")]
    Range(String),
    /// The call does not suit the epoch that is open.
    #[error("{0}")]
    Sync(&'static str),
    #[error("only a window from MPI_Win_create_dynamic takes attached memory")]
    Flavor,
    #[error("no memory is attached at {0:#x}; give MPI_Win_detach the address that MPI_Win_attach was given")]
    NotAttached(usize),
    #[error("{0}")]
    Type(String),
    #[error(
        "a rank has no memory left for a window, or for a copy of a scattered buffer; ask for less, or raise `ulimit -v`"
    )]
    NoMemory,
    /// The fabric has told the user why.
    #[error("rank {0} of the window has failed or ended")]
    Lost(u32),
    /// The host's own code for the failure of a collective.
    #[error("a collective of the window has failed")]
    Host(i32),
}

impl Error {
    pub(crate) fn detached(rank: u32) -> Self {
        Self::Range(format!("an access to rank {rank} reaches memory that is not attached to the window"))
    }
}
