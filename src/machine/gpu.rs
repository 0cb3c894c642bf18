//! NVIDIA GPUs through NVML, which is loaded at run time and may be absent.

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::{Device, Nvml};

use crate::model::Gpu;

/// `NVML_NVLINK_MAX_LINKS` in CUDA 13.
const MAX_NVLINKS: u32 = 36;

pub struct Gpus(Nvml);

/// One GPU at one moment.
pub struct GpuSample {
    pub index: u32,
    pub usage: Option<f64>,
    pub memory_bytes: Option<f64>,
    pub watts: Option<f64>,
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

    /// The GPUs on which any of `pids` computes, or all of them if `pids` is None.
    pub fn sample(&self, pids: Option<&[u32]>) -> Vec<GpuSample> {
        let pids_by_gpu: Vec<(u32, Vec<u32>)> =
            self.devices().map(|(index, device)| (index, processes(&device))).collect();
        let used = pids.map(|pids| used_by(pids, &pids_by_gpu, is_visible));
        let slowdowns =
            ThrottleReasons::HW_SLOWDOWN | ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
        let sample = |(index, device): (u32, Device)| GpuSample {
            index,
            usage: device.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
            memory_bytes: device.memory_info().ok().map(|memory| memory.used as f64),
            watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            celsius: device.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
            throttled: device.current_throttle_reasons().ok().map(|reasons| reasons.intersects(slowdowns)),
        };
        self.devices().filter(|(index, _)| used.as_ref().is_none_or(|used| used.contains(index))).map(sample).collect()
    }
}

/// Vulkan's work counts as graphics, and CUDA's as compute.
fn processes(device: &Device) -> Vec<u32> {
    let lists = [device.running_compute_processes(), device.running_graphics_processes()];
    lists.into_iter().flatten().flatten().map(|process| process.pid).collect()
}

fn is_visible(pid: u32) -> bool {
    std::path::Path::new(&format!("/proc/{pid}")).exists()
}

/// The GPUs that run one of `pids`. In a container many drivers report the host's process ids, so if none matches, it
/// is the GPUs that run a process from outside the container.
fn used_by(pids: &[u32], pids_by_gpu: &[(u32, Vec<u32>)], is_visible: impl Fn(u32) -> bool) -> Vec<u32> {
    let gpus_running = |wanted: &dyn Fn(u32) -> bool| -> Vec<u32> {
        pids_by_gpu.iter().filter(|(_, running)| running.iter().copied().any(wanted)).map(|(index, _)| *index).collect()
    };
    let matching = gpus_running(&|pid| pids.contains(&pid));
    if matching.is_empty() { gpus_running(&|pid| !is_visible(pid)) } else { matching }
}

#[cfg(test)]
mod tests {
    use super::used_by;

    #[test]
    fn gpus_are_matched_by_process_id_or_else_by_a_process_outside_the_container() {
        let pids_by_gpu = [(0, vec![7]), (1, vec![8, 9]), (2, vec![])];
        assert_eq!(used_by(&[9], &pids_by_gpu, |_| true), [1]);
        assert_eq!(used_by(&[5], &pids_by_gpu, |_| true), [0; 0]);
        assert_eq!(used_by(&[5], &pids_by_gpu, |pid| pid == 7), [1]);
    }
}
