//! Prints each sample's address and branch stack, to compare with `perf script -F ip,brstack`.
//!
//! ```text
//! cargo run -p hotfold-formats --example branch_stacks < perf.data
//! ```

use hotfold_formats::perf::{Event, for_each_event};
use hotfold_formats::{Input, ReadError};

fn main() -> Result<(), ReadError> {
    for_each_event(Input::new(std::io::stdin())?, |event| {
        if let Event::Sample(sample) = event {
            let branches: String = sample.branches.iter().map(|b| format!(" {:#x}/{:#x}", b.from, b.to)).collect();
            println!("{:x}{branches}", sample.ip);
        }
    })
}
