use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use hotfold_base::{Addr, Span};

/// Switches for finding a fault in a pass. By default all passes run everywhere, and nothing is kept.
#[derive(Clone, Debug, Default)]
pub struct Controls {
    /// The names of passes that do not run.
    pub disabled: Vec<String>,
    /// Passes change only the code that comes from these addresses.
    pub transform_only: Option<Span>,
    /// The starts of the functions whose regions stay plain copies.
    pub plain: BTreeSet<Addr>,
    /// The names of the passes after which regions are kept as text. [`Controls::INPUT`] stands for before the first.
    pub dump_after: Vec<String>,
    /// By function. A clone adds to the same list.
    pub dumps: Arc<Mutex<BTreeMap<Addr, Vec<String>>>>,
}

impl Controls {
    pub const INPUT: &str = "input";

    pub fn is_enabled(&self, pass: &str) -> bool {
        !self.disabled.iter().any(|name| name == pass)
    }

    /// Whether the code that comes from `addr` may be transformed.
    pub fn allows(&self, addr: Addr) -> bool {
        self.transform_only.is_none_or(|span| span.contains(addr))
    }

    pub(crate) fn dump(&self, pass: &str, function: Addr, text: impl FnOnce() -> String) {
        if self.dump_after.iter().any(|name| name == pass) {
            let text = format!("; after {pass}\n{}", text());
            let mut all = self.dumps.lock().unwrap_or_else(PoisonError::into_inner);
            let dumps = all.entry(function).or_default();
            // A hot function goes through the first passes twice.
            dumps.extend((!dumps.contains(&text)).then_some(text));
        }
    }

    /// The text of the regions so far, each with the start of its function, in address order.
    pub fn take_dumps(&self) -> Vec<(Addr, String)> {
        let all = std::mem::take(&mut *self.dumps.lock().unwrap_or_else(PoisonError::into_inner));
        all.into_iter().map(|(function, dumps)| (function, dumps.concat())).collect()
    }
}
