//! The energy that this machine's CPU packages use, from the RAPL counters of Linux's powercap interface.

use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

use crate::time::{Nanos, monotonic};

const FOLDER: &str = "/sys/class/powercap";

/// Names another folder. Docker hides the usual one, so a container needs it mounted elsewhere.
const FOLDER_VARIABLE: &str = "ABREAST_POWERCAP";

/// No package draws this much, which bounds how soon its counter can wrap.
const MAX_PACKAGE_WATTS: f64 = 1500.0;

pub struct CpuPackages {
    packages: Vec<Package>,
    last_read: Nanos,
    joules: f64,
}

struct Package {
    folder: PathBuf,
    /// The counter wraps to 0 here.
    range_microjoules: u64,
    last_microjoules: u64,
}

impl CpuPackages {
    /// The smallest range in use, AMD's 65 kJ, lasts four times as long.
    pub const MAX_INTERVAL: Nanos = Nanos::secs(10);

    /// None unless every package can be read, which by default only root may do.
    pub fn open() -> Option<CpuPackages> {
        let folder = std::env::var_os(FOLDER_VARIABLE).map_or_else(|| FOLDER.into(), PathBuf::from);
        CpuPackages::open_in(&folder, monotonic())
    }

    fn open_in(folder: &Path, now: Nanos) -> Option<CpuPackages> {
        let mut packages = Vec::new();
        for zone in read_dir(folder).ok()?.flatten() {
            let folder = zone.path();
            // AMD's zones have Intel's name too. The others, such as `core`, `psys` and those of `intel-rapl-mmio`,
            // overlap a package.
            let is_rapl = zone.file_name().to_string_lossy().starts_with("intel-rapl:");
            if is_rapl && read_to_string(folder.join("name")).ok()?.starts_with("package") {
                let range_microjoules = read_number(&folder, "max_energy_range_uj")?;
                let last_microjoules = read_number(&folder, "energy_uj")?;
                packages.push(Package { folder, range_microjoules, last_microjoules });
            }
        }
        (!packages.is_empty()).then_some(CpuPackages { packages, last_read: now, joules: 0.0 })
    }

    /// What all packages have used since they were opened. After None the count is lost: a counter could not be read,
    /// or may have wrapped more than once.
    pub fn joules(&mut self) -> Option<f64> {
        self.joules_at(monotonic())
    }

    fn joules_at(&mut self, now: Nanos) -> Option<f64> {
        let max_microjoules = (now - self.last_read).as_secs() * MAX_PACKAGE_WATTS * 1e6;
        self.last_read = now;
        for package in &mut self.packages {
            if max_microjoules > package.range_microjoules as f64 {
                return None;
            }
            let count = read_number(&package.folder, "energy_uj")?;
            let used = match count.checked_sub(package.last_microjoules) {
                Some(used) => used,
                None => package.range_microjoules.checked_sub(package.last_microjoules - count)?,
            };
            package.last_microjoules = count;
            self.joules += used as f64 / 1e6;
        }
        Some(self.joules)
    }
}

fn read_number(folder: &Path, name: &str) -> Option<u64> {
    read_to_string(folder.join(name)).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(root: &Path, zone: &str, name: &str, joules: u64) {
        let folder = root.join(zone);
        std::fs::create_dir_all(&folder).unwrap();
        let count = format!("{joules}000000");
        for (file, text) in [("name", name), ("max_energy_range_uj", "65000000000"), ("energy_uj", &count)] {
            std::fs::write(folder.join(file), format!("{text}\n")).unwrap();
        }
    }

    #[test]
    fn packages_add_up_across_a_wrap_and_zones_that_overlap_them_are_left_out() {
        let root = tempfile::tempdir().unwrap();
        let set_all = |first, second, others| {
            set(root.path(), "intel-rapl:0", "package-0", first);
            set(root.path(), "intel-rapl:1", "package-1", second);
            for (zone, name) in
                [("intel-rapl:0:0", "core"), ("intel-rapl:2", "psys"), ("intel-rapl-mmio:0", "package-0")]
            {
                set(root.path(), zone, name, others);
            }
        };
        set_all(64_990, 10, 1);
        let mut packages = CpuPackages::open_in(root.path(), Nanos::ZERO).unwrap();
        set_all(20, 110, 500);
        assert_eq!(packages.joules_at(Nanos::secs(1)), Some(30.0 + 100.0));
        assert_eq!(packages.joules_at(Nanos::secs(600)), None, "it may have wrapped unseen");
    }

    #[test]
    fn one_package_that_cannot_be_read_leaves_no_figure() {
        let root = tempfile::tempdir().unwrap();
        assert!(CpuPackages::open_in(root.path(), Nanos::ZERO).is_none());
        set(root.path(), "intel-rapl:0", "package-0", 1);
        set(root.path(), "intel-rapl:1", "package-1", 1);
        std::fs::remove_file(root.path().join("intel-rapl:1/energy_uj")).unwrap();
        assert!(CpuPackages::open_in(root.path(), Nanos::ZERO).is_none());
    }
}
