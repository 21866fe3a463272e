//! The sysfs tree in which libibverbs and UCX discover the devices.

use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::abi::{IB_USER_VERBS_ABI_VERSION, MLX5_IB_UVERBS_ABI_VERSION};
use crate::card::device::{self, Device};
use crate::message::{DEVICE_MAJOR, FIRST_DEVICE_MINOR};

fn grouped(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

/// As Linux prints it: words of 32 CPUs, the highest first.
fn cpu_mask(cpus: &RangeInclusive<u16>) -> String {
    let word = |index: u16| (0..32).filter(|bit| cpus.contains(&(index * 32 + bit))).map(|bit| 1 << bit).sum::<u32>();
    (0..=cpus.end() / 32).rev().map(|index| format!("{:08x}", word(index))).collect::<Vec<_>>().join(",")
}

pub fn write(root: &Path, devices: &[Device]) -> std::io::Result<()> {
    let put = |name: &str, text: &str| {
        let path = root.join("class").join(name);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        fs::write(path, format!("{text}\n"))
    };
    put("infiniband_verbs/abi_version", &IB_USER_VERBS_ABI_VERSION.to_string())?;
    fs::create_dir(root.join("class/infiniband"))?;
    let (vendor, part) = (device::PCI_VENDOR, device::PCI_DEVICE);
    for (index, device) in (0..).zip(devices) {
        let verbs = |name: &str, text: &str| put(&format!("infiniband_verbs/uverbs{index}/{name}"), text);
        verbs("ibdev", &device.name)?;
        verbs("dev", &format!("{DEVICE_MAJOR}:{}", FIRST_DEVICE_MINOR + index))?;
        verbs("abi_version", &MLX5_IB_UVERBS_ABI_VERSION.to_string())?;

        // UCX finds the PCI function by resolving the link, as it is in the real tree.
        let function = root.join(format!("devices/pci0000:00/0000:{:02x}:00.0", index + 1));
        let node = function.join("infiniband").join(&device.name);
        fs::create_dir_all(&node)?;
        symlink(&function, node.join("device"))?;
        symlink(&node, root.join("class/infiniband").join(&device.name))?;
        let card = |name: &str, text: &str| put(&format!("infiniband/{}/{name}", device.name), text);
        card("node_type", "1: CA")?;
        card("node_guid", &grouped(&device.guid()))?;
        card("board_id", "software-model")?;
        card("device/modalias", &format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd00000001bc02sc07i00"))?;
        card("device/vendor", &format!("{vendor:#06x}"))?;
        card("device/device", &format!("{part:#06x}"))?;
        card("device/numa_node", "-1")?;
        if let Some(cpus) = &device.spec.cpus {
            card("device/local_cpus", &cpu_mask(cpus))?;
        }
        if let Some(class) = device.spec.traffic_class {
            card("tc/1/traffic_class", &format!("Global tclass={class}"))?;
        }
        card("ports/1/link_layer", if device.spec.roce { "Ethernet" } else { "InfiniBand" })?;
        card("ports/1/pkeys/0", "0xffff")?;
        for slot in 0..device::GID_TABLE_LEN {
            let gid = device.gid(slot);
            card(&format!("ports/1/gids/{slot}"), &grouped(&gid.map_or([0; 16], |gid| gid.raw)))?;
            let kind = if gid.is_some_and(|gid| gid.roce_v2) { "RoCE v2" } else { "IB/RoCE v1" };
            card(&format!("ports/1/gid_attrs/types/{slot}"), kind)?;
            if device.spec.roce && gid.is_some() {
                // libibverbs looks the name up, and this is the one interface that every network namespace has.
                card(&format!("ports/1/gid_attrs/ndevs/{slot}"), "lo")?;
            }
        }
    }
    Ok(())
}
