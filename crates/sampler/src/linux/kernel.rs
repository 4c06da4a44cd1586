//! Where the running kernel is, and which build.

use std::fs;

use hotfold_formats::perf::Mapping;

/// As perf names it: the offset of such a mapping is the address of the symbol at the end of its path.
const PATH: &str = "[kernel.kallsyms]_text";
const BUILD_ID_NOTE: u32 = 3;

/// None if the kernel hides its addresses from this user.
pub(super) fn mapping() -> Option<Mapping> {
    let symbols = fs::read_to_string("/proc/kallsyms").ok()?;
    let (start, end) =
        (address_of(&symbols, "_text").or(address_of(&symbols, "_stext"))?, address_of(&symbols, "_etext")?);
    let build_id = fs::read("/sys/kernel/notes").ok().and_then(|notes| build_id(&notes)).unwrap_or_default();
    let length = end.checked_sub(start)?;
    Some(Mapping { pid: Mapping::KERNEL, start, length, file_offset: start, path: PATH.into(), build_id, inode: None })
}

fn address_of(symbols: &str, name: &str) -> Option<u64> {
    let line = symbols.lines().find(|line| line.split(' ').nth(2) == Some(name))?;
    u64::from_str_radix(line.split(' ').next()?, 16).ok().filter(|&address| address != 0)
}

fn build_id(mut notes: &[u8]) -> Option<Vec<u8>> {
    loop {
        let (header, rest) = notes.split_first_chunk::<12>()?;
        let [owner_size, size, kind] = std::array::from_fn(|index| u32::from_ne_bytes(header.as_chunks().0[index]));
        let (owner, rest) = rest.split_at_checked((owner_size as usize).next_multiple_of(4))?;
        if (owner, kind) == (b"GNU\0", BUILD_ID_NOTE) {
            return rest.get(..size as usize).map(Vec::from);
        }
        notes = rest.get((size as usize).next_multiple_of(4)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_address_is_none() {
        let symbols = "0000000000000000 T _stext\nffffffff9a000000 T _text\n";
        assert_eq!((address_of(symbols, "_stext"), address_of(symbols, "_text")), (None, Some(0xffff_ffff_9a00_0000)));
    }

    #[test]
    fn the_build_id_is_found_among_other_notes() {
        let header = |fields: [u32; 3]| fields.map(u32::to_ne_bytes).concat();
        let notes = [&header([4, 5, 3])[..], b"Xen\0hello\0\0\0", &header([4, 2, 3]), b"GNU\0id\0\0"].concat();
        assert_eq!(build_id(&notes), Some(b"id".into()));
    }
}
