//! The peaks of this machine's CPUs and GPUs, which a roofline is drawn against.

use super::check::DoctorCheck;
use crate::machine::{self, Gpus};
use crate::model::{DevicePeak, PeakSource};
use crate::text::{counted, figure, listed};

/// All CPUs together, and then each GPU.
pub fn measure() -> Vec<DevicePeak> {
    let mut peaks = vec![machine::cpu_peak(None)];
    if let Some(gpus) = Gpus::open() {
        peaks.extend((0..).zip(gpus.uuids()).map(|(index, _)| gpus.peak(&[index])));
    }
    peaks
}

pub fn checks(peaks: &[DevicePeak]) -> Vec<DoctorCheck> {
    let check = |(position, peak): (usize, &DevicePeak)| {
        let arithmetic = peak.gflop_s.map(|peak| format!("{} GFLOP/s", figure(peak)));
        let memory = peak.gb_s.map(|peak| format!("{} GB/s from memory", figure(peak)));
        let figures = listed(arithmetic.into_iter().chain(memory));
        let check = match peak.source {
            PeakSource::Measured => DoctorCheck::new(
                "CPU peak",
                format!("{figures}, measured in 32 bits on {}", counted(peak.devices, "CPU")),
            ),
            PeakSource::Nvml if figures.is_empty() => {
                DoctorCheck::new(&format!("GPU {} peak", position - 1), "unknown".into())
            }
            PeakSource::Nvml => DoctorCheck::new(
                &format!("GPU {} peak", position - 1),
                format!("{figures}, in 16 bits, computed from the clocks that NVML reports"),
            ),
        };
        let is_known = peak.gflop_s.is_some() && peak.gb_s.is_some();
        check.remedy_unless(is_known, "for a roofline, give `peak_tflop_s` and `memory_bandwidth_gb_s` in the lineup")
    };
    peaks.iter().enumerate().map(check).collect()
}
