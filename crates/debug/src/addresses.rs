//! From addresses of an output back to those of its original.

use hotfold_base::{Addr, Span};
use hotfold_records::AddressMap;

use crate::error::Result;

/// What an address of an output stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Original {
    pub addr: Addr,
    /// The call that is the next frame in the original, if hotfold inlined it.
    pub inlined_at: Option<Addr>,
}

/// Any address outside the copies stands for itself, and so does one in a generated routine.
pub fn original_address(map: &AddressMap, addr: Addr) -> Result<Original> {
    let fragment = Span::find(&map.fragments, addr, |fragment| fragment.span).map(|index| &map.fragments[index]);
    for run in fragment.filter(|fragment| fragment.function != Addr(0)).into_iter().flat_map(|it| it.cursor()) {
        let run = run?.in_backtraces();
        if run.span.contains(addr) {
            return Ok(Original { addr: run.original(addr), inlined_at: run.inlined_at });
        }
    }
    Ok(Original { addr, inlined_at: None })
}
