//! The dynamic section.

use hotfold_base::{Addr, Span};
use object::{LittleEndian as Le, pod};

use crate::abi;

/// The entries of the dynamic section, without the terminator. A static non-PIE program has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dynamic {
    pub entries: Vec<(abi::DynamicTag, u64)>,
}

impl Dynamic {
    pub const ENTRY_SIZE: u64 = 16;

    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let raw = pod::slice_from_all_bytes::<abi::Dyn64<Le>>(bytes).unwrap_or_default();
        let entries = raw.iter().map(|entry| (entry.d_tag.get(Le), entry.d_val.get(Le)));
        Self { entries: entries.take_while(|&(tag, _)| tag != abi::DT_NULL).collect() }
    }

    pub fn value(&self, tag: abi::DynamicTag) -> Option<u64> {
        self.entries.iter().find(|entry| entry.0 == tag).map(|entry| entry.1)
    }

    pub fn address(&self, tag: abi::DynamicTag) -> Option<Addr> {
        self.value(tag).map(Addr)
    }

    pub(crate) fn table(&self, start: abi::DynamicTag, size: abi::DynamicTag) -> Option<Span> {
        Some(Span::sized(self.address(start)?, self.value(size)?))
    }
}
