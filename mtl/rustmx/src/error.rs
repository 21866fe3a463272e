//! What can go wrong, worded for users.

/// Its text names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no setting of that name.
    #[error("there is no setting mtl_rustmx_{name}; did you mean mtl_rustmx_{nearest}?")]
    #[non_exhaustive]
    UnknownSetting {
        /// As given.
        name: String,
        /// The real name most like it.
        nearest: &'static str,
    },
    /// A setting cannot take that value.
    #[error("mtl_rustmx_{name} cannot be {value:?}: {allowed}")]
    #[non_exhaustive]
    BadSetting {
        /// The setting.
        name: &'static str,
        /// As given.
        value: String,
        /// What it takes.
        allowed: String,
    },
    /// A transport that is needed cannot be opened.
    #[error("{0}")]
    Unavailable(String),
}
