fn main() -> std::process::ExitCode {
    abreast::main()
}
