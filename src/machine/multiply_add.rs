//! Loops of 32-bit multiply-adds that touch no memory. They are in assembly, so that every build runs the same code.
//!
//! Each round updates enough separate registers to hide the latency of an instruction.

/// Runs for less than a millisecond, and returns its floating-point operations.
pub type Kernel = fn() -> f64;

/// The kernel with the widest vectors that this CPU has. None for a CPU without fused multiply-add.
#[cfg(target_arch = "x86_64")]
pub fn widest() -> Option<Kernel> {
    const ROUNDS: u64 = 50_000;
    macro_rules! kernel {
        ($step:literal, $lanes:literal) => {
            || {
                // SAFETY: the CPU has these instructions, which change only the registers that are named as changed.
                unsafe {
                    std::arch::asm!(
                        "vzeroall",
                        "2:",
                        ".irp r,0,1,2,3,4,5,6,7,8,9,10,11", $step, ".endr",
                        "dec rcx",
                        "jnz 2b",
                        "vzeroupper",
                        inout("rcx") ROUNDS => _,
                        clobber_abi("sysv64"),
                    );
                }
                (ROUNDS * 12 * 2 * $lanes) as f64
            }
        };
    }
    if is_x86_feature_detected!("avx512f") {
        Some(kernel!(r"vfmadd231ps zmm\r, zmm14, zmm15", 16))
    } else if is_x86_feature_detected!("fma") {
        Some(kernel!(r"vfmadd231ps ymm\r, ymm14, ymm15", 8))
    } else {
        None
    }
}

#[cfg(target_arch = "aarch64")]
pub fn widest() -> Option<Kernel> {
    const ROUNDS: u64 = 50_000;
    Some(|| {
        // SAFETY: every 64-bit Arm CPU has NEON, and only the registers that are named as changed are.
        unsafe {
            std::arch::asm!(
                ".irp r,0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31", r"movi v\r\().4s, #0", ".endr",
                "2:",
                ".irp r,0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27", r"fmla v\r\().4s, v30.4s, v31.4s", ".endr",
                "subs x9, x9, #1",
                "b.ne 2b",
                inout("x9") ROUNDS => _,
                clobber_abi("C"),
            );
        }
        (ROUNDS * 20 * 2 * 4) as f64
    })
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn widest() -> Option<Kernel> {
    None
}
