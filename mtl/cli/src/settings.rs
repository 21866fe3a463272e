//! The settings that the user has given, as text that can travel to a worker.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use rustmx::{Error, Settings};
use serde::{Deserialize, Serialize};

use crate::output;

const VARIABLE_PREFIX: &str = "OMPI_MCA_mtl_rustmx_";
pub const PREFIX: &str = "mtl_rustmx_";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Choices(pub BTreeMap<String, String>);

impl Choices {
    /// Reads the environment, and then each `NAME=VALUE`.
    pub fn gather(flags: &[String]) -> Result<Self> {
        let mut choices = Self::default();
        for (variable, value) in std::env::vars_os() {
            let variable = variable.to_string_lossy();
            let Some(name) = variable.strip_prefix(VARIABLE_PREFIX) else { continue };
            match Settings::default().set(name, "") {
                Err(error) => output::say(format_args!("ignoring {variable}: {error}")),
                Ok(()) => choices = choices.with(name, &value.to_string_lossy()),
            }
        }
        for flag in flags {
            let usage = || format!("--set takes NAME=VALUE, such as transports=self,shm, and not {flag:?}");
            let (name, value) = flag.split_once('=').with_context(usage)?;
            let name = name.trim().to_lowercase();
            choices = choices.with(name.strip_prefix(PREFIX).unwrap_or(&name), value);
        }
        choices.settings()?;
        Ok(choices)
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut choices = self.clone();
        choices.0.insert(name.into(), value.trim().into());
        choices
    }

    /// Leaves one transport, on one port if it needs any.
    pub fn only(&self, transport: &str, port: Option<&str>) -> Self {
        self.with("transports", transport).with("devices", port.unwrap_or_default())
    }

    pub fn parse(&self) -> Result<rustmx_settings::Settings> {
        let mut settings = rustmx_settings::Settings::default();
        self.0.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        Ok(settings)
    }

    pub fn set_verbosity(&self) -> Result<()> {
        self.parse().map(|settings| rustmx_settings::log::VERBOSE.store(settings.verbose, Relaxed))
    }

    /// For an endpoint.
    pub fn settings(&self) -> Result<Settings, Error> {
        let mut settings = Settings::default();
        self.0.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        Ok(settings)
    }
}
