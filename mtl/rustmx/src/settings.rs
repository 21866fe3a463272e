//! Settings as text.

use crate::error::Error;

/// The settings of the manual, each named without its `mtl_rustmx_` prefix.
#[derive(Clone, Debug, Default)]
pub struct Settings(pub(crate) rustmx_settings::Settings);

impl Settings {
    /// Takes a value as people type it: in any case, with spaces, and sizes such as `64k`. An empty one is the default.
    ///
    /// ```
    /// let mut settings = rustmx::Settings::default();
    /// settings.set("transports", "self, SHM")?;
    /// assert!(settings.set("transports", "pigeon").is_err());
    /// # Ok::<(), rustmx::Error>(())
    /// ```
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        self.0.set(name, value).map_err(|error| match error {
            rustmx_settings::Error::Unknown { name, nearest } => Error::UnknownSetting { name, nearest },
            rustmx_settings::Error::BadValue { name, value, allowed } => Error::BadSetting { name, value, allowed },
        })
    }
}
