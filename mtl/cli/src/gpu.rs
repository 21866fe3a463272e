//! What a node has for GPU buffers. The field names are those of `info --json`, and so are kept for ever.

use rustmx_memory::gpu::{Choice, Cuda, DeviceInfo, Options, has_peermem};
use serde::Serialize;
use tabwriter::Alignment;

use crate::output::{by_reason, table};

#[derive(Serialize)]
pub struct Gpus {
    cuda: Option<String>,
    devices: Vec<Device>,
    paths: Vec<Path>,
}

#[derive(Serialize)]
struct Device {
    name: String,
    dmabuf: bool,
}

#[derive(Serialize)]
struct Path {
    name: &'static str,
    /// Why it is unavailable, and the remedy.
    problem: Option<String>,
}

impl Gpus {
    /// `has_card` says whether a transport with RDMA reads is available.
    pub fn survey(options: Options, has_card: bool) -> Self {
        let devices =
            Cuda::load().map_err(|error| format!("NVIDIA's driver does not load: {error}")).and_then(|cuda| {
                cuda.devices().map_err(|error| format!("{error}; see nvidia-smi and CUDA_VISIBLE_DEVICES"))
            });
        let common = match &devices {
            _ if options.choice == Choice::None => Some("mtl_rustmx_gpu is no".into()),
            Err(why) => Some(format!("{why}. Other vendors' GPUs are staged by Open MPI 5, and are not listed here")),
            Ok(_) => None,
        };
        let devices: Vec<_> = devices
            .into_iter()
            .flatten()
            .map(|DeviceInfo { name, has_dmabuf }| Device { name, dmabuf: has_dmabuf })
            .collect();
        let path = |name, obstacles: &[(bool, &str)]| {
            let own = obstacles.iter().find(|(applies, _)| *applies).map(|(_, why)| why.to_string());
            Path { name, problem: common.clone().or(own) }
        };
        let only_stages = (options.choice == Choice::Accelerator, "mtl_rustmx_gpu is accelerator, which only stages");
        let direct = [
            only_stages,
            (!options.direct, "mtl_rustmx_gpu_direct is off"),
            (!has_card, "no RC or DC transport is available"),
            (
                !has_peermem() && !devices.iter().any(|device| device.dmabuf),
                "no GPU has dmabuf, which needs NVIDIA's open kernel driver, and the module nvidia_peermem is not loaded",
            ),
        ];
        let ipc = [only_stages, (options.ipc_limit == 0, "mtl_rustmx_gpu_ipc_limit is 0")];
        let paths = vec![path("staging", &[]), path("ipc", &ipc), path("direct", &direct)];
        Self { cuda: Cuda::load().and_then(Cuda::version).ok(), devices, paths }
    }

    pub fn describe(&self) -> String {
        let driver = self.cuda.iter().map(|version| format!("  driver\tCUDA {version}"));
        let devices = (0..).zip(&self.devices).map(|(number, Device { name, dmabuf }): (u32, _)| {
            format!("  GPU {number}\t{name}, {} dmabuf", if *dmabuf { "with" } else { "without" })
        });
        let verdicts = self.paths.iter().map(|path| (path.name, path.problem.clone().unwrap_or("available".into())));
        [table(driver.chain(devices), Alignment::Left), by_reason(verdicts)].join("\n").trim_start_matches('\n').into()
    }
}
