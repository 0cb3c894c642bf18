//! What /proc shows of another process and of the CPU. On a system without /proc, nothing is found.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{read, read_dir, read_link, read_to_string};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

/// The state of a listening socket in /proc/net/tcp.
const LISTEN: &str = "0A";

#[derive(Clone, Copy, Debug)]
pub struct Process(pub u32);

impl Process {
    pub fn command(self) -> Option<Vec<String>> {
        self.read_list("cmdline").filter(|words| !words.is_empty())
    }

    pub fn environment(self) -> Option<BTreeMap<String, String>> {
        let entries = self.read_list("environ")?;
        let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
        Some(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    /// Its program, its libraries and the devices that it has mapped. A file that was removed or replaced since
    /// has " (deleted)" after its path.
    pub fn mapped_files(self) -> Option<BTreeSet<String>> {
        let maps = read(format!("/proc/{}/maps", self.0)).ok()?;
        let maps = String::from_utf8_lossy(&maps);
        Some(maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned())).collect())
    }

    /// Where abreast can open the file that this process calls `path`, even if it is in a container.
    pub fn resolve(self, path: &Path) -> PathBuf {
        match path.strip_prefix("/") {
            Ok(from_root) => Path::new(&format!("/proc/{}/root", self.0)).join(from_root),
            Err(_) => Path::new(&format!("/proc/{}/cwd", self.0)).join(path),
        }
    }

    fn read_list(self, file: &str) -> Option<Vec<String>> {
        let bytes = read(format!("/proc/{}/{file}", self.0)).ok()?;
        Some(String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect())
    }

    pub fn open_files(self) -> impl Iterator<Item = PathBuf> {
        let files = read_dir(format!("/proc/{}/fd", self.0)).into_iter().flatten().flatten();
        files.filter_map(|file| read_link(file.path()).ok())
    }

    /// Whether its id is one that abreast can see, which those outside abreast's own container are not.
    pub fn is_visible(self) -> bool {
        Path::new(&format!("/proc/{}", self.0)).exists()
    }

    /// The CPUs that it may run on.
    pub fn allowed_cpus(self) -> Option<Vec<usize>> {
        let status = read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
        let mut cpus = Vec::new();
        for range in list.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(cpus)
    }

    /// Whether it runs in the container with this id, which is in the paths of its control group or of its mounts.
    pub fn is_in_container(self, id: &str) -> bool {
        let has_id =
            |file: &&str| read_to_string(format!("/proc/{}/{file}", self.0)).is_ok_and(|text| text.contains(id));
        !id.is_empty() && ["cgroup", "mountinfo"].iter().any(has_id)
    }

    fn holds_any(self, sockets: &[PathBuf]) -> bool {
        self.open_files().any(|target| sockets.contains(&target))
    }
}

/// The processes that listen at this loopback host and port. Those of other users are seen only by root.
pub fn listeners(host: &str, port: u16) -> Vec<Process> {
    let wanted = host.parse::<IpAddr>().ok().filter(|address| !address.is_unspecified());
    let accepts = |bound: IpAddr| match wanted {
        Some(wanted) => bound.is_unspecified() || bound.to_canonical() == wanted,
        None => bound.is_unspecified() || bound.to_canonical().is_loopback(),
    };
    let mut sockets = Vec::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let table = read_to_string(table).unwrap_or_default();
        for (address, bound_port, inode) in table.lines().filter_map(listening_socket) {
            if bound_port == port && accepts(address) {
                sockets.push(PathBuf::from(format!("socket:[{inode}]")));
            }
        }
    }
    if sockets.is_empty() {
        return Vec::new();
    }
    let entries = read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Process);
    processes.filter(|process| process.holds_any(&sockets)).collect()
}

/// The address, port and inode in a line of /proc/net/tcp. An address is 32-bit words in the machine's byte order.
fn listening_socket(line: &str) -> Option<(IpAddr, u16, &str)> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    if *fields.get(3)? != LISTEN {
        return None;
    }
    let (address, port) = fields[1].split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?, fields.get(9)?))
}

/// The CPU's instruction sets, which x86 lists as `flags` and Arm as `Features`.
pub fn cpu_flags() -> BTreeSet<String> {
    let text = read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let flags = fields.find(|(name, _)| matches!(name.trim(), "flags" | "Features" | "features"));
    flags.into_iter().flat_map(|(_, flags)| flags.split_whitespace()).map(str::to_owned).collect()
}
