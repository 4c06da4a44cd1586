use std::path::Path;

use anyhow::{Context, Result};
use hotfold_base::{Addr, hex};
use hotfold_debug::original_address;

use crate::debug::address_map_of;
use crate::files::Input;

/// Addresses of an output, as its original has them.
#[derive(Clone, Debug)]
pub struct Translated {
    /// The original's build id, in hexadecimal.
    pub original_id: String,
    /// For each address, its frames in the original, innermost first: two where hotfold inlined a call, else one.
    pub frames: Vec<Vec<u64>>,
}

/// `addresses` are link-time addresses of `output`, which may be stripped.
///
/// A return address belongs to the call before it, whose copy need not be followed by what followed the original.
pub fn translate(output: &Path, addresses: &[u64], are_return_addresses: bool) -> Result<Translated> {
    let output = Input::open(output)?;
    let map = address_map_of(&output.image()?).with_context(|| output.name())?;
    let map = map.view();
    let step = i64::from(are_return_addresses);
    let frames = addresses.iter().map(|&addr| {
        let original = original_address(&map, Addr(addr).offset(-step)).with_context(|| output.name())?;
        Ok([original.addr].into_iter().chain(original.inlined_at).map(|addr| addr.offset(step).0).collect())
    });
    Ok(Translated { original_id: hex(map.original_id), frames: frames.collect::<Result<_>>()? })
}
