//! The only `unsafe` code: system calls that no crate wraps as we need them.

pub mod readable;
pub mod steering;
pub mod systemd;
pub mod timer;
pub mod udp;

/// The index of a network interface, given its name or its index.
pub fn interface_index(name: &str) -> Option<u32> {
    let text = std::ffi::CString::new(name).ok()?;
    // SAFETY: `text` is a C string that outlives the call, and is only read.
    let index = unsafe { libc::if_nametoindex(text.as_ptr()) };
    if index == 0 {
        name.parse().ok()
    } else {
        Some(index)
    }
}

/// The effective user of this process.
pub fn user_id() -> u32 {
    // SAFETY: the call takes no argument, and cannot fail.
    unsafe { libc::geteuid() }
}

/// Runs `function` when the process exits, by whichever thread and path.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: `function` is a safe function that lives as long as the program, and cannot unwind into the C library.
    unsafe { libc::atexit(function) };
}

/// Gives the memory that the allocator holds free back to the kernel.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}
