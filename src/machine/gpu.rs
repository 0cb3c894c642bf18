//! NVIDIA GPUs through NVML, which is loaded at run time and may be absent.

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use super::gpu_use::{MemoryUsed, VISIBLE_DEVICES, used_by, visible_gpus};
use super::procfs::Process;
use crate::model::{DevicePeak, Gpu, PeakSource};

/// `NVML_NVLINK_MAX_LINKS` in CUDA 13.
const MAX_NVLINKS: u32 = 36;

pub struct Gpus(Nvml);

/// One GPU at one moment.
pub struct GpuSample {
    pub index: u32,
    pub usage: Option<f64>,
    pub memory_bytes: Option<f64>,
    pub watts: Option<f64>,
    /// Since its driver was loaded. GPUs before Volta do not count it.
    pub joules: Option<f64>,
    pub celsius: Option<f64>,
    /// Slowed down for heat or by its power supply.
    pub throttled: Option<bool>,
}

impl Gpus {
    pub fn open() -> Option<Gpus> {
        // Drivers always install the versioned name; the plain one comes only with development packages.
        Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok().map(Gpus)
    }

    fn devices(&self) -> impl Iterator<Item = (u32, Device<'_>)> {
        (0..self.0.device_count().unwrap_or(0)).filter_map(|index| Some((index, self.0.device_by_index(index).ok()?)))
    }

    pub fn driver(&self) -> Option<String> {
        self.0.sys_driver_version().ok()
    }

    /// The newest CUDA that the driver supports.
    pub fn cuda(&self) -> Option<String> {
        self.0.sys_cuda_driver_version().ok().map(|version| format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    pub fn describe(&self) -> Vec<Gpu> {
        let describe = |(index, device): (u32, Device)| Gpu {
            model: device.name().ok(),
            memory_bytes: device.memory_info().ok().map(|memory| memory.total),
            power_limit_watts: device.enforced_power_limit().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            power_state: device.performance_state().ok().map(|state| format!("P{}", state.as_c())),
            topology: self.topology(index, &device),
        };
        self.devices().map(describe).collect()
    }

    fn topology(&self, index: u32, device: &Device) -> Option<String> {
        let mut text = format!("PCIe {} x{}", device.max_pcie_link_gen().ok()?, device.current_pcie_link_width().ok()?);
        let links = (0..MAX_NVLINKS).filter(|link| device.link_wrapper_for(*link).is_active().unwrap_or(false)).count();
        if links > 0 {
            text += &format!(", {links} NVLinks");
        }
        #[cfg(target_os = "linux")]
        if index > 0
            && let Ok(level) = self.0.device_by_index(0).and_then(|first| device.topology_common_ancestor(first))
        {
            text += &format!(", {level:?} to GPU 0");
        }
        #[cfg(not(target_os = "linux"))]
        let _ = index;
        Some(text)
    }

    /// The sum over the GPUs with these indices.
    pub fn peak(&self, indices: &[u32]) -> DevicePeak {
        let sum = |of: fn(&Device) -> Option<f64>| {
            indices.iter().map(|index| of(&self.0.device_by_index(*index).ok()?)).sum::<Option<f64>>()
        };
        DevicePeak { source: PeakSource::Nvml, devices: indices.len(), gflop_s: sum(gflop_s), gb_s: sum(gb_s) }
    }

    /// By index.
    pub fn uuids(&self) -> Vec<String> {
        let uuid = |index| self.0.device_by_index(index).and_then(|device| device.uuid()).unwrap_or_default();
        (0..self.0.device_count().unwrap_or(0)).map(uuid).collect()
    }

    /// The bytes in use on each GPU.
    pub fn memory_used(&self) -> MemoryUsed {
        self.devices().filter_map(|(index, device)| Some((index, device.memory_info().ok()?.used))).collect()
    }

    /// The GPUs on which an engine with these processes computes.
    pub fn used_by(&self, pids: &[u32]) -> Vec<u32> {
        let pids_by_gpu: Vec<(u32, Vec<u32>)> =
            self.devices().map(|(index, device)| (index, processes(&device))).collect();
        let allowed = || {
            let setting = pids.iter().find_map(|pid| Process(*pid).environment()?.remove(VISIBLE_DEVICES));
            visible_gpus(setting.as_deref(), &self.uuids())
        };
        used_by(pids, &pids_by_gpu, |pid| Process(pid).is_visible(), allowed)
    }

    /// The GPUs on which an engine with these processes computes.
    pub fn sample(&self, pids: &[u32]) -> Vec<GpuSample> {
        let used = self.used_by(pids);
        let slowdowns =
            ThrottleReasons::HW_SLOWDOWN | ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        let sample = |(index, device): (u32, Device)| GpuSample {
            index,
            usage: device.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
            memory_bytes: device.memory_info().ok().map(|memory| memory.used as f64),
            watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            joules: device.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1e3),
            celsius: device.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
            throttled: device.current_throttle_reasons().ok().map(|reasons| reasons.intersects(slowdowns)),
        };
        self.devices().filter(|(index, _)| used.contains(index)).map(sample).collect()
    }
}

/// Vulkan's work counts as graphics, and CUDA's as compute.
fn processes(device: &Device) -> Vec<u32> {
    let lists = [device.running_compute_processes(), device.running_graphics_processes()];
    lists.into_iter().flatten().flatten().map(|process| process.pid).collect()
}

/// Memory moves data on both edges of the clock that NVML reports.
fn gb_s(device: &Device) -> Option<f64> {
    let bytes_per_clock = 2.0 * f64::from(device.memory_bus_width().ok()?) / 8.0;
    Some(bytes_per_clock * f64::from(device.max_clock_info(Clock::Memory).ok()?) / 1e3)
}

fn gflop_s(device: &Device) -> Option<f64> {
    let capability = device.cuda_compute_capability().ok()?;
    // Dense 16-bit operations of the tensor cores in one clock, for each CUDA core.
    let per_core = match (capability.major, capability.minor) {
        (7, _) => 16.0,
        (8, 0) | (9, _) => 32.0,
        (8, 6 | 9) | (12, _) => 8.0,
        (10, _) => 64.0,
        _ => return None,
    };
    let megahertz = f64::from(device.max_clock_info(Clock::SM).ok()?);
    Some(per_core * f64::from(device.num_cores().ok()?) * megahertz / 1e3)
}
