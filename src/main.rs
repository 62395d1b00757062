fn main() -> std::process::ExitCode {
    dnsgate::cli::main()
}
