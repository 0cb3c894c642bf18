//! Measures the most that a set of CPUs can compute, and read from memory, in a second.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use super::multiply_add;
use super::system::{allowed_cpus, pin_thread};
use crate::model::{DevicePeak, PeakSource};

/// The best trial counts, since whatever else runs on the machine can only slow one down.
const TRIALS: usize = 8;
const TRIAL: Duration = Duration::from_millis(25);

/// Over all threads. It is several times the last cache level of most processors.
const MIN_BUFFER_BYTES: usize = 512 << 20;
const MIN_BYTES_PER_THREAD: usize = 16 << 20;
const READ_BYTES: usize = 1 << 20;

/// With one thread on each of `cpus`, or else on each CPU that this process may use.
pub fn cpu_peak(cpus: Option<&[usize]>) -> DevicePeak {
    let all = || Vec::from_iter(0..std::thread::available_parallelism().map_or(1, usize::from));
    let mut cpus = cpus.map(<[usize]>::to_vec).or_else(allowed_cpus).unwrap_or_else(all);
    // A container's quota may allow fewer threads than it shows CPUs.
    cpus.truncate(all().len());
    let buffer_bytes = (MIN_BUFFER_BYTES / cpus.len().max(1)).max(MIN_BYTES_PER_THREAD);
    let reader = || {
        let buffer = vec![1u8; buffer_bytes];
        let mut position = 0;
        move || {
            position = (position + READ_BYTES) % (buffer.len() - READ_BYTES);
            black_box(memchr::memchr(0, &buffer[position..][..READ_BYTES]));
            READ_BYTES as f64
        }
    };
    DevicePeak {
        source: PeakSource::Measured,
        devices: cpus.len(),
        gflop_s: multiply_add::widest().map(|kernel| best_rate(&cpus, || kernel) / 1e9),
        gb_s: Some(best_rate(&cpus, reader) / 1e9),
    }
}

/// Each thread calls `prepare` once, and then its result again and again. That returns how much work it did.
fn best_rate<Work: FnMut() -> f64>(cpus: &[usize], prepare: impl Fn() -> Work + Sync) -> f64 {
    let start_together = Barrier::new(cpus.len());
    let trials_on = |cpu: usize| {
        pin_thread(cpu);
        let mut work = prepare();
        [(); TRIALS].map(|()| {
            start_together.wait();
            let began = Instant::now();
            let mut done = 0.0;
            while began.elapsed() < TRIAL {
                done += work();
            }
            done / began.elapsed().as_secs_f64()
        })
    };
    let rates: Vec<[f64; TRIALS]> = std::thread::scope(|scope| {
        let threads: Vec<_> = cpus.iter().map(|cpu| scope.spawn(|| trials_on(*cpu))).collect();
        threads.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    (0..TRIALS).map(|trial| rates.iter().map(|of_thread| of_thread[trial]).sum()).fold(0.0, f64::max)
}
