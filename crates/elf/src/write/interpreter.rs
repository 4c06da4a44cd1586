//! What Linux before 6.7 demands of a program interpreter, such as `ld.so`.
//!
//! Those kernels map the bytes that each segment of an interpreter has in the file, and then see to the zero-filled part
//! of the highest segment alone: they clear the rest of its last page, and fail if that is read-only. So the file of an
//! output holds the zeros of `.bss` and of the counters, and its last segment ends with a page. A program, static or
//! not, and a library need neither: their loaders fill every segment.

use crate::{Error, Image, abi};

const LARGEST_BSS: u64 = 64 << 20;

/// Whether the kernel may load `image` as an interpreter. Fails if its zeros then cannot be put into the file.
pub(super) fn is_interpreter(image: &Image) -> Result<bool, Error> {
    let stands_alone = image.segment(abi::PT_INTERP).is_none() && image.dynamic.value(abi::DT_NEEDED).is_none();
    let is_shared = image.is_library() || image.position_independent && image.dynamic.value(abi::DT_SONAME).is_some();
    if !(stands_alone && is_shared && image.load_at(image.entry).is_some_and(|load| load.is_executable()))
        || image.entry == image.span().start
    {
        return Ok(false);
    }
    let Some((last, others)) = image.loads().split_last() else { return Ok(false) };
    let zeros = last.memory_size - last.file_size;
    let can_grow = last.file_size == 0 || others.iter().all(|load| load.offset + load.file_size <= last.offset);
    if zeros > LARGEST_BSS || zeros > 0 && !can_grow {
        let cause = "it may be a program interpreter, and its .bss cannot be put into the file as Linux before 6.7 \
                     would need; if it is a plain library, link it with -Wl,-e,0";
        return Err(Error::Unsupported(cause.into()));
    }
    Ok(true)
}
