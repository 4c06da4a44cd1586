//! The paths and messages of the start-up code.

use hotfold_base::hex;

/// In the order of [`Texts::new`].
#[derive(Clone, Copy)]
pub(super) enum Text {
    DefaultPath,
    NameInDirectory,
    Auxv,
    Environ,
    Complaint,
    CannotOpen,
    ReadOnly,
    Forbidden,
    OtherBuild,
    NoRoom,
    CannotMap,
}

/// The strings that start-up needs, each ended by a zero.
pub(super) struct Texts(Vec<Vec<u8>>);

impl Texts {
    pub fn new(counts_path: &[u8], build_id: &[u8]) -> Self {
        let name = format!("/{}.counts", hex(&build_id[..build_id.len().min(64)]));
        let texts: [&[u8]; 11] = [
            counts_path,
            name.as_bytes(),
            b"/proc/self/auxv",
            b"/proc/self/environ",
            b"hotfold: this run is not counted: ",
            b" cannot be opened or created; name another file in HOTFOLD_COUNTS\n",
            b" is on a read-only file system; name a file on a writable volume in HOTFOLD_COUNTS\n",
            b" may not be written by this process; change its permissions, or name another file in HOTFOLD_COUNTS\n",
            b" is not the counts file of this build; remove it, or name another file in HOTFOLD_COUNTS\n",
            b" has no room to grow; free some space, or name another file in HOTFOLD_COUNTS\n",
            b" cannot be mapped; name a file on a local disk in HOTFOLD_COUNTS\n",
        ];
        Self(texts.iter().map(|text| [text, &[0][..]].concat()).collect())
    }

    pub fn offset(&self, text: Text) -> u64 {
        self.0[..text as usize].iter().map(|text| text.len() as u64).sum()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.0.concat()
    }
}
