#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod allocator;
mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    allocator::keep_freed_memory();
    cli::main()
}
