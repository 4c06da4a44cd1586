//! What a file has beside its bytes: a mode, an owner, and extended attributes such as capabilities and access lists.

use std::ffi::{CStr, CString};
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{XattrFlags, fsetxattr, getxattr, listxattr};

const SET_UID: u32 = 0o4000;
const SET_GID: u32 = 0o2000;
const CAPABILITIES: &CStr = c"security.capability";
/// These vouch for the contents, so they are false of any other file.
const INTEGRITY: [&CStr; 2] = [c"security.ima", c"security.evm"];
/// Linux's limit on a value, and on the list of names.
const LARGEST: usize = 1 << 16;

#[derive(Clone, Debug)]
pub(crate) struct Attributes {
    mode: u32,
    uid: u32,
    gid: u32,
    extended: Vec<(CString, Vec<u8>)>,
}

impl Attributes {
    /// Those of the file at `path`, which has this `metadata`.
    pub fn of(path: &Path, metadata: &Metadata) -> Self {
        let mut buffer = vec![0; LARGEST];
        let length = listxattr(path, &mut buffer[..]).unwrap_or(0);
        let names = buffer[..length].split_inclusive(|&byte| byte == 0);
        let names: Vec<_> = names.filter_map(|name| CString::from_vec_with_nul(name.to_vec()).ok()).collect();
        let extended = names.into_iter().filter_map(|name| {
            let length = getxattr(path, &name, &mut buffer[..]).ok()?;
            Some((name, buffer[..length].to_vec()))
        });
        Self { mode: metadata.mode(), extended: extended.collect(), ..Self::permissions(metadata) }
    }

    /// Who may read, write and run a file, and nothing that grants privileges.
    pub fn permissions(metadata: &Metadata) -> Self {
        Self { mode: metadata.mode() & 0o777, uid: metadata.uid(), gid: metadata.gid(), extended: Vec::new() }
    }

    /// Whether the kernel may demand a signature of the contents. A plain hash is one that it computes again by itself.
    pub fn has_signature(&self) -> bool {
        const SIGNATURE_TYPES: [u8; 3] = [3, 5, 6];
        let is_signature = |value: &[u8]| value.first().is_some_and(|kind| SIGNATURE_TYPES.contains(kind));
        self.extended.iter().any(|(name, value)| INTEGRITY.contains(&name.as_c_str()) && is_signature(value))
    }

    /// Gives `file` all that the user may. Returns the privileges that it did not get.
    ///
    /// The order matters: a write or a new owner clears capabilities and set-id bits, and a read-only file takes no
    /// `user.` attributes.
    pub fn give_to(&self, file: &File) -> io::Result<Vec<&'static str>> {
        let (mut mode, mut lost) = (self.mode, Vec::new());
        if mode & (SET_UID | SET_GID) != 0 {
            // A set-id bit lends out the rights of an owner or a group, so it goes only with that owner or group.
            let group = (SET_GID, fchown(file, None, Some(self.gid)), "set-gid bit");
            let owner = (SET_UID, fchown(file, Some(self.uid), None), "set-uid bit");
            for (bit, given, name) in [owner, group] {
                if mode & bit != 0 && given.is_err() {
                    mode &= !bit;
                    lost.push(name);
                }
            }
        }
        for (name, value) in self.extended.iter().filter(|(name, _)| !INTEGRITY.contains(&name.as_c_str())) {
            if fsetxattr(file, name, value, XattrFlags::empty()).is_err() && name.as_c_str() == CAPABILITIES {
                lost.push("file capabilities");
            }
        }
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok(lost)
    }
}
