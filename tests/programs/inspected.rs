//! The like of inspected.c. It has no `std`, whose debug information would take most of a test's time.
#![no_std]
#![no_main]

use core::sync::atomic::{AtomicI64, Ordering::Relaxed};

static SINK: AtomicI64 = AtomicI64::new(0);
static LIMIT: AtomicI64 = AtomicI64::new(1 << 40);
#[unsafe(export_name = "finished")]
static FINISHED: AtomicI64 = AtomicI64::new(0);

#[link(name = "c")]
unsafe extern "C" {}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[inline(never)]
fn rare(reason: i64) {
    SINK.store(reason, Relaxed); // stop
}

#[inline(never)]
fn mix(seed: i64, factor: i64) -> i64 {
    let mut product = seed * factor;
    if seed > LIMIT.load(Relaxed) {
        rare(seed + 40000);
        product += seed + factor;
    }
    SINK.store(product, Relaxed);
    product + seed + SINK.load(Relaxed) // stop
}

#[unsafe(no_mangle)]
#[inline(never)]
fn scan(start: i64, stride: i64, count: i64) -> i64 {
    let on_stack = start + 7000;
    core::hint::black_box(&on_stack);
    let mut total = 100000;
    for step in 0..count {
        let mixed = mix(start + step, stride);
        total ^= mixed; // stop
    }
    total + on_stack
}

#[unsafe(no_mangle)]
extern "C" fn main(argc: i32) -> i32 {
    if argc > 1 {
        LIMIT.store(502, Relaxed);
    }
    for round in 0..if argc > 1 { 2 } else { 4000 } {
        SINK.store(scan(500 + round, 30 + i64::from(argc), 3 + FINISHED.load(Relaxed)), Relaxed);
    }
    FINISHED.store(1, Relaxed);
    0
}
