//! Regions and proofs make many small allocations, on every thread.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Each stage reuses what the last has freed. Returning that to the kernel in between would cost a twentieth of the time.
#[expect(unsafe_code)]
pub fn keep_freed_memory() {
    const MILLISECONDS: std::ffi::c_long = 10_000;
    // SAFETY: The call stores a number. It must not race with other threads, and `main` has started none yet.
    unsafe { libmimalloc_sys::mi_option_set_default(libmimalloc_sys::mi_option_purge_delay, MILLISECONDS) }
}
