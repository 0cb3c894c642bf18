"""What each conda environment asks for. After a change, run `python3 scripts/installer lock`."""

LLAMA_BUILD = "9222"
OLD_LLAMA_BUILD = "8646"
OLDEST_RUST = "1.93.1"
RUST_TARGETS = ("aarch64-apple-darwin", "aarch64-unknown-linux-gnu")

PYTHON = ["python ==3.12.15", "pip ==26.2.1"]
# The official images of vLLM may have one of these, so the probes are tested on them too.
NEWER_PYTHONS = ("3.13", "3.14")

SPECS = {
    "python": PYTHON,
    **{f"python-{version}": [f"python {version}.*"] for version in NEWER_PYTHONS},
    "llama.cpp": [f"llama.cpp =={LLAMA_BUILD} cpu*"],
    "llama.cpp-old": [f"llama.cpp =={OLD_LLAMA_BUILD} cpu*"],
    # vLLM's wheel asks for torch==2.13.0+cpu, which only PyTorch's own index has: the same release.
    "vllm": [
        *PYTHON,
        "pytorch ==2.13.0 cpu_mkl*",
        "torchvision ==0.28.0",
        "numpy ==2.3.5",
        "libnuma ==2.0.18",
    ],
    "ollama": ["ollama ==0.24.0 cpu*"],
    "cmake": ["cmake >=3.20", "ninja"],
    "node": ["nodejs ==22.22.3"],
    "linters": [*PYTHON, "shellcheck ==0.11.0"],
    # A standard library suits only the compiler that built it, so the compiler is installed too.
    "rust": [
        f"rust =={OLDEST_RUST}",
        *(f"rust-std-{target} =={OLDEST_RUST}" for target in RUST_TARGETS),
    ],
}
