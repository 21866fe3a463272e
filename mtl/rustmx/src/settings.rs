//! Settings as text.

use crate::error::Error;

/// The settings of the manual. They are read from no variable or file.
#[derive(Clone, Debug, Default)]
pub struct Settings(pub(crate) rustmx_settings::Settings);

impl Settings {
    /// Takes a value as people type it: in any case, with spaces, and sizes such as `64k`. An empty one is the default.
    /// The name may have its prefix `mtl_rustmx_`, or not.
    ///
    /// ```
    /// let mut settings = rustmx::Settings::default();
    /// settings.set("transports", "self, SHM")?;
    /// settings.set("mtl_rustmx_hang_report", "30")?;
    /// assert!(settings.set("transports", "pigeon").is_err());
    /// # Ok::<(), rustmx::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no such setting, or it cannot take that value.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let name = name.strip_prefix("mtl_rustmx_").unwrap_or(name);
        self.0.set(name, value).map_err(|error| match error {
            rustmx_settings::Error::Unknown { name, nearest } => Error::UnknownSetting { name, nearest },
            rustmx_settings::Error::BadValue { name, value, allowed } => Error::BadSetting { name, value, allowed },
        })
    }
}
