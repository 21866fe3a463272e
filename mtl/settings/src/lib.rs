//! Internal to rustmx, with no stable interface: every setting, defined once. Open MPI's parameters, the public crate,
//! `rustmx info` and the manual all come from [`SETTINGS`].

pub mod log;

use std::time::Duration;

use rustmx_fabric::{Registration, transport_names};
use rustmx_memory::gpu::{self, Choice};

#[derive(Clone, Debug)]
pub struct Settings {
    pub fabric: rustmx_fabric::Options,
    pub engine: rustmx_engine::Options,
    pub gpu: gpu::Options,
    pub verbose: bool,
    /// Only Open MPI's component reads these three.
    pub priority: u16,
    pub shortcut: bool,
    pub progress_thread: bool,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no setting mtl_rustmx_{name}; did you mean mtl_rustmx_{nearest}?")]
    Unknown { name: String, nearest: &'static str },
    #[error("mtl_rustmx_{name} cannot be {value:?}: {allowed}")]
    BadValue { name: &'static str, value: String, allowed: String },
}

pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    /// Takes trimmed text. An error says what is allowed.
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "priority",
        default: "0",
        help: "At 0, rustmx runs only in jobs that name it. Above 20 it displaces ob1, and above 51 UCX.",
        apply: |settings, text| number(text, 0..=1000).map(|value| settings.priority = value),
    },
    Setting {
        name: "transports",
        default: "auto",
        help: "The transports that may be used, as a comma list of self, shm, rc_mlx5, dc_mlx5, ud_mlx5, rc_verbs, \
               ud_verbs and tcp. One left out is never used.",
        apply: |settings, text| unless_auto(text, transports).map(|value| settings.fabric.transports = value),
    },
    Setting {
        name: "devices",
        default: "auto",
        help: "The RDMA devices or ports that may be used, as a comma list such as mlx5_0:1,mlx5_1.",
        apply: |settings, text| {
            let devices = unless_auto(text, |text| Ok(items(text).map(String::from).collect()))?;
            settings.fabric.devices = devices.unwrap_or_default();
            Ok(())
        },
    },
    Setting {
        name: "gid_index",
        default: "auto",
        help: "The port's GID to use. By default, the most routable: RoCE v2 before v1, and IPv4 before IPv6.",
        apply: |settings, text| {
            unless_auto(text, |text| number(text, 0..=255)).map(|value| settings.fabric.rdma.gid_index = value)
        },
    },
    Setting {
        name: "service_level",
        default: "auto",
        help: "InfiniBand's service level, or Ethernet's priority. By default, 0.",
        apply: |settings, text| {
            unless_auto(text, |text| number(text, 0..=15)).map(|value| settings.fabric.rdma.service_level = value)
        },
    },
    Setting {
        name: "traffic_class",
        default: "auto",
        help: "The traffic class of routed packets. By default, on RoCE v2 the port's global class in sysfs or else \
               106, and otherwise 0.",
        apply: |settings, text| {
            unless_auto(text, |text| number(text, 0..=255)).map(|value| settings.fabric.rdma.traffic_class = value)
        },
    },
    Setting {
        name: "partition_key",
        default: "auto",
        help: "The InfiniBand partition, such as 0x8001. By default, the first of which the port is a full member.",
        apply: |settings, text| {
            unless_auto(text, |text| number(text, 1..=0xffff)).map(|value| settings.fabric.rdma.partition_key = value)
        },
    },
    Setting {
        name: "registration",
        default: "auto",
        help: "How RDMA cards are given the program's memory: pinned, or on_demand, which has the card fault pages in. \
               At auto, it is pinned unless the limit on locked memory, or a lack of memory hooks, stands in the way.",
        apply: |settings, text| registration(text).map(|value| settings.fabric.rdma.registration = value),
    },
    Setting {
        name: "tag_offload",
        default: "no",
        help: "Let the card match receives of 8 KiB or more on rc_mlx5, so that long messages arrive while a rank \
               computes. Short messages become slower. It has not run on real hardware.",
        apply: |settings, text| switch(text).map(|value| settings.fabric.rdma.tag_offload = value),
    },
    Setting {
        name: "verbs_dir",
        default: "auto",
        help: "The folder of libibverbs.so.1 and libmlx5.so.1. By default, the system's search path.",
        apply: |settings, text| {
            unless_auto(text, |text| Ok(text.into())).map(|value| settings.fabric.rdma.library_dir = value)
        },
    },
    Setting {
        name: "interfaces",
        default: "auto",
        help: "The network interfaces that TCP may use, as a comma list of names and CIDR blocks, or after ^ those that \
               it may not. By default, those that btl_tcp_if_include or btl_tcp_if_exclude allow, or else all.",
        apply: |settings, text| unless_auto(text, str::parse).map(|value| settings.fabric.tcp.interfaces = value),
    },
    Setting {
        name: "ports",
        default: "auto",
        help: "The ports on which TCP may listen, as a range such as 50000-50999. Each rank of a node takes one. \
               By default, the kernel chooses.",
        apply: |settings, text| unless_auto(text, str::parse).map(|value| settings.fabric.tcp.ports = value),
    },
    Setting {
        name: "unexpected_limit",
        default: "256m",
        help: "Bytes of unreceived messages that a rank holds before senders must keep theirs.",
        apply: |settings, text| size(text).map(|value| settings.engine.unexpected_limit = value),
    },
    Setting {
        name: "peer_timeout",
        default: "10m",
        help: "How long a peer on another node may owe an answer, with no sign of death, before it is given up. \
               At 0, it never is.",
        apply: |settings, text| {
            let fabric = &mut settings.fabric;
            duration(text).map(|value| (fabric.rdma.peer_timeout, fabric.tcp.peer_timeout) = (value, value))
        },
    },
    Setting {
        name: "gpu",
        default: "auto",
        help: "How GPU buffers are reached, where Open MPI supports them. At auto, by NVIDIA's driver if Open MPI has chosen \
               CUDA. At accelerator, always by Open MPI 5's framework. At no, every buffer is taken to be the host's.",
        apply: |settings, text| gpu_choice(text).map(|value| settings.gpu.choice = value),
    },
    Setting {
        name: "gpu_ipc_limit",
        default: "8g",
        help: "Bytes of its neighbours' GPU memory that a rank keeps mapped. At 0, CUDA IPC is not used.",
        apply: |settings, text| size(text).map(|value| settings.gpu.ipc_limit = value),
    },
    Setting {
        name: "gpu_direct",
        default: "no",
        help: "Let RDMA cards read from and into GPU memory, by dmabuf or peermem. It has not run on real hardware.",
        apply: |settings, text| switch(text).map(|value| settings.gpu.direct = value),
    },
    Setting {
        name: "shortcut",
        default: "yes",
        help: "Under the cm PML, serve every call from rustmx's own table. At no, every call passes through cm's requests.",
        apply: |settings, text| switch(text).map(|value| settings.shortcut = value),
    },
    Setting {
        name: "progress_thread",
        default: "no",
        help: "While a rank has windows, a thread serves the one-sided operations that need its help, so that they finish \
               though it computes. Each MPI call then takes a lock.",
        apply: |settings, text| switch(text).map(|value| settings.progress_thread = value),
    },
    Setting {
        name: "verbose",
        default: "no",
        help: "Say which transport and thresholds serve each peer, and why.",
        apply: |settings, text| switch(text).map(|value| settings.verbose = value),
    },
    Setting {
        name: "stats",
        default: "no",
        help: "At MPI_Finalize, print each rank's messages and bytes by transport and protocol, and its other counters.",
        apply: |settings, text| switch(text).map(|value| settings.engine.stats = value),
    },
    Setting {
        name: "hang_report",
        default: "0",
        help: "Seconds that a rank waits with no progress before it prints its queues. At 0, it never does.",
        apply: |settings, text| duration(text).map(|value| settings.engine.hang_report = value),
    },
];

impl Default for Settings {
    fn default() -> Self {
        let (fabric, engine, gpu, verbose, priority, shortcut, progress_thread) = Default::default();
        let mut settings = Self { fabric, engine, gpu, verbose, priority, shortcut, progress_thread };
        for setting in SETTINGS {
            (setting.apply)(&mut settings, setting.default).expect("a default is allowed");
        }
        settings
    }
}

impl Settings {
    /// Takes a value as people type it: in any case, with spaces, and sizes such as `64k`. An empty one is the default.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let setting = SETTINGS.iter().find(|setting| setting.name == name).ok_or_else(|| {
            let likeness = |setting: &&Setting| (strsim::jaro_winkler(setting.name, &name.to_lowercase()) * 1e6) as u32;
            let nearest = SETTINGS.iter().max_by_key(likeness).expect("there are settings").name;
            Error::Unknown { name: name.into(), nearest }
        })?;
        let text = Some(value.trim()).filter(|text| !text.is_empty()).unwrap_or(setting.default);
        (setting.apply)(self, text).map_err(|allowed| Error::BadValue {
            name: setting.name,
            value: value.into(),
            allowed,
        })
    }
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

fn unless_auto<T>(text: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    (!text.eq_ignore_ascii_case("auto")).then(|| parse(text)).transpose()
}

fn transports(text: &str) -> Result<Vec<&'static str>, String> {
    let allowed = || format!("give auto, or a comma list of {}", transport_names().join(", "));
    let known = |item: &str| {
        let found = transport_names().into_iter().find(|name| name.eq_ignore_ascii_case(item));
        found.ok_or_else(|| format!("there is no transport {item:?}; {}", allowed()))
    };
    let listed = items(text).map(known).collect::<Result<Vec<_>, _>>()?;
    if listed.is_empty() { Err(allowed()) } else { Ok(listed) }
}

fn registration(text: &str) -> Result<Registration, String> {
    match text.to_ascii_lowercase().replace(['-', ' '], "_").as_str() {
        "auto" => Ok(Registration::Auto),
        "pinned" => Ok(Registration::Pinned),
        "on_demand" | "odp" => Ok(Registration::OnDemand),
        _ => Err("give auto, pinned or on_demand".into()),
    }
}

fn gpu_choice(text: &str) -> Result<Choice, String> {
    match (text.to_ascii_lowercase().as_str(), switch(text)) {
        ("auto", _) | (_, Ok(true)) => Ok(Choice::Auto),
        ("accelerator", _) => Ok(Choice::Accelerator),
        ("none", _) | (_, Ok(false)) => Ok(Choice::None),
        _ => Err("give auto, accelerator or no".into()),
    }
}

fn number<N: TryFrom<u64>>(text: &str, range: std::ops::RangeInclusive<u64>) -> Result<N, String> {
    let parsed = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let value = parsed.ok().filter(|value| range.contains(value)).and_then(|value| value.try_into().ok());
    value.ok_or_else(|| format!("give a whole number from {} to {}", range.start(), range.end()))
}

fn size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes.map(|bytes| bytes as usize).map_err(|_| "give a size in bytes, such as 65536, 64k, 256m or 2g".into())
}

/// A bare number is seconds. Zero is `None`.
fn duration(text: &str) -> Result<Option<Duration>, String> {
    let text = text.to_ascii_lowercase();
    if text == "never" || switch(&text) == Ok(false) {
        return Ok(None);
    }
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(&text).ok());
    time.map(|time| (!time.is_zero()).then_some(time))
        .ok_or_else(|| "give a number of seconds, such as 30, a time such as 10m or 2h, or 0".into())
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "yes" | "true" | "on" => Ok(true),
        "no" | "false" | "off" => Ok(false),
        // Open MPI's users are used to levels such as 100.
        level => level.parse().map(|level: u32| level > 0).map_err(|_| "give yes or no, or 1 or 0".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        let mut settings = Settings::default();
        settings.set(name, value).map(|()| settings).map_err(|error| error.to_string())
    }

    #[test]
    fn transports_take_any_case_and_spacing() {
        for text in ["shm,self", " SHM , Self ", "shm self", "shm,,self,"] {
            assert_eq!(with("transports", text).unwrap().fabric.transports, Some(vec!["shm", "self"]), "{text}");
        }
        for text in ["", "  ", "AUTO"] {
            assert_eq!(with("transports", text).unwrap().fabric.transports, None, "{text}");
        }
    }

    #[test]
    fn a_wrong_transport_lists_the_valid_ones() {
        let error = with("transports", "self,vader").unwrap_err();
        assert!(error.contains("\"vader\"") && transport_names().iter().all(|name| error.contains(name)), "{error}");
        assert!(with("transports", ",").is_err());
    }

    #[test]
    fn on_demand_is_spelt_in_several_ways() {
        for text in ["on_demand", "On-Demand", "on demand", "ODP"] {
            assert_eq!(with("registration", text).unwrap().fabric.rdma.registration, Registration::OnDemand, "{text}");
        }
        assert!(with("registration", "lazy").unwrap_err().ends_with("auto, pinned or on_demand"));
    }

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["65536", "64k", "64K", " 64 KiB ", "64kb", "0.0625m"] {
            assert_eq!(with("unexpected_limit", text).unwrap().engine.unexpected_limit, 65536, "{text}");
        }
        for text in ["-1", "lots", "64q", "99999999999g"] {
            assert!(with("unexpected_limit", text).unwrap_err().contains("such as"), "{text}");
        }
    }

    #[test]
    fn a_number_out_of_range_names_the_range() {
        assert_eq!(with("priority", "0x3C").unwrap().priority, 60);
        assert!(with("priority", "1001").unwrap_err().contains("from 0 to 1000"));
    }

    #[test]
    fn times_take_a_unit_and_fractions() {
        let limit = |text| with("hang_report", text).map(|settings| settings.engine.hang_report);
        assert_eq!([limit("30"), limit("30 s"), limit("30.0S")], [const { Ok(Some(Duration::from_secs(30))) }; 3]);
        assert_eq!([limit("0"), limit("0s"), limit("off")], [const { Ok(None) }; 3]);
        assert_eq!([limit("10m"), limit("10 MIN"), limit("600")], [const { Ok(Some(Duration::from_secs(600))) }; 3]);
        assert!(limit("-1").is_err() && limit("soon").unwrap_err().contains("seconds"));
    }

    #[test]
    fn a_misspelt_name_suggests_the_nearest() {
        assert!(with("transport", "shm").unwrap_err().ends_with("mtl_rustmx_transports?"));
        assert!(with("VERBOSE", "1").unwrap_err().ends_with("mtl_rustmx_verbose?"));
    }
}
