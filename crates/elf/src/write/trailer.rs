//! The bytes after an ELF image, which every file that is made from the image ends with too.

use hotfold_base::Writer;

use super::Extension;
use crate::Image;

/// A payload that a program finds from the end of its file, or from the end of its section headers.
#[derive(Default)]
pub struct Trailer {
    bytes: Vec<u8>,
    /// Its offset within a page is kept, since the program may map it.
    offset: usize,
    page: usize,
}

impl Trailer {
    pub fn of(image: &Image) -> Self {
        let bytes = image.trailer().to_vec();
        Self { offset: image.bytes.len() - bytes.len(), bytes, page: Extension::page_size(image.machine) as usize }
    }

    /// Ends `file` with the section headers `table` and the trailer. Returns the table's offset.
    pub fn end(&self, file: &mut Vec<u8>, table: &[u8]) -> u64 {
        const TABLE_ALIGN: usize = 8;
        file.pad_to(TABLE_ALIGN);
        if !self.bytes.is_empty() {
            let padding = (self.offset & !(TABLE_ALIGN - 1)).wrapping_sub(file.len() + table.len()) % self.page;
            file.resize(file.len() + padding, 0);
        }
        let offset = file.len() as u64;
        file.reserve_exact(table.len() + self.bytes.len());
        file.extend_from_slice(table);
        file.extend_from_slice(&self.bytes);
        offset
    }
}
