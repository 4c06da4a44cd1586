//! The files of an image, in a directory or in a tar file, and those that are added to them.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::write::GzEncoder;
use serde::de::DeserializeOwned;
use tar::EntryType;

use super::compression::Compression;
use crate::fingerprint::{BUFFER_SIZE, open_regular};

pub(super) const INDEX: &str = "index.json";
const LARGEST_DOCUMENT: u64 = 64 << 20;
const MOST_LINKS: usize = 8;
const TAR_BLOCK: u64 = 512;
const NO_SCRATCH: &str = "cannot write a temporary file; point TMPDIR elsewhere";

pub(super) struct Store {
    base: Base,
    /// In the order in which they must appear: what is referred to comes before what refers to it.
    added: Vec<(PathBuf, File)>,
}

enum Base {
    Directory(PathBuf),
    Archive { tar: File, compression: Compression, members: Vec<Member>, by_name: BTreeMap<PathBuf, usize> },
}

struct Member {
    /// `None` for a name that leads out of the archive, which nothing can refer to.
    name: Option<PathBuf>,
    /// With its headers and its padding.
    whole: Range<u64>,
    data: Range<u64>,
    /// `docker save` writes a layer that occurs twice as a link.
    link: Option<PathBuf>,
}

/// The path without `.` and `..`, unless it starts at the root or leads above its start.
fn normalized(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut path, part| match part {
        Component::Normal(name) => Some(path.join(name)),
        Component::CurDir => Some(path),
        Component::ParentDir => path.pop().then_some(path),
        Component::RootDir | Component::Prefix(_) => None,
    })
}

pub(super) fn scratch_file() -> Result<File> {
    tempfile::tempfile().context(NO_SCRATCH)
}

impl Store {
    pub fn directory(path: &Path) -> Self {
        Self { base: Base::Directory(path.into()), added: Vec::new() }
    }

    pub fn archive(mut tar: File) -> Result<Self> {
        let compression = Compression::of(&mut BufReader::new(&tar))?;
        tar.rewind()?;
        if compression != Compression::None {
            let mut plain = scratch_file()?;
            io::copy(&mut compression.decoder(BufReader::with_capacity(BUFFER_SIZE, tar)), &mut plain)?;
            plain.rewind()?;
            tar = plain;
        }
        let (mut members, size) = (Vec::<Member>::new(), tar.metadata()?.len());
        for entry in tar::Archive::new(&tar).entries_with_seek()? {
            let entry = entry.map_err(|_| anyhow::anyhow!("it is not a whole tar file"))?;
            let (path, start) = (entry.path()?, entry.raw_file_position());
            let data = start..start.saturating_add(entry.size());
            ensure!(data.end <= size, "it is cut short");
            let link = entry.link_name()?.map(|link| match entry.header().entry_type() {
                EntryType::Symlink => path.parent().unwrap_or(&path).join(link),
                _ => link.into(),
            });
            let whole = members.last().map_or(0, |last| last.whole.end)..data.end.next_multiple_of(TAR_BLOCK);
            members.push(Member { name: normalized(&path), whole, data, link });
        }
        let by_name = members.iter().enumerate().filter_map(|(index, it)| Some((it.name.clone()?, index))).collect();
        Ok(Self { base: Base::Archive { tar, compression, members, by_name }, added: Vec::new() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_ok()
    }

    /// Readers of an archive share its position, so only one may be in use.
    pub fn open(&self, name: &str) -> Result<io::Take<File>> {
        self.find(name).with_context(|| format!("cannot read its {name:?}"))
    }

    fn find(&self, name: &str) -> Result<io::Take<File>> {
        let mut name = PathBuf::from(name);
        for _ in 0..MOST_LINKS {
            name = normalized(&name).context("the path leads out of the image")?;
            let (mut tar, member) = match &self.base {
                Base::Directory(directory) => return Ok(open_regular(&directory.join(name))?.take(u64::MAX)),
                Base::Archive { tar, members, by_name, .. } => {
                    (tar, &members[*by_name.get(&name).context("it is missing")?])
                }
            };
            let Some(link) = &member.link else {
                tar.seek(SeekFrom::Start(member.data.start))?;
                return Ok(tar.try_clone()?.take(member.data.end - member.data.start));
            };
            name = link.clone();
        }
        bail!("its links form a loop")
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let document = BufReader::new(self.open(name)?.take(LARGEST_DOCUMENT));
        serde_json::from_reader(document).with_context(|| format!("its {name:?} is malformed"))
    }

    /// Adds a file, or replaces one. `name` is never taken from the image.
    pub fn add(&mut self, name: &str, content: File) {
        self.added.retain(|added| added.0 != Path::new(name));
        self.added.push((name.into(), content));
    }

    pub fn add_bytes(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let mut file = scratch_file()?;
        file.write_all(content).context(NO_SCRATCH)?;
        self.add(name, file);
        Ok(())
    }

    /// Each file appears whole, and the index last. So the layout always holds the old images or the new ones.
    pub fn write_in_place(self) -> Result<()> {
        let Base::Directory(top) = &self.base else { bail!("an archive cannot be changed in place") };
        for (name, mut content) in self.added {
            let path = top.join(&name);
            let directory = path.parent().unwrap_or(top);
            let mut inner = directory.ancestors().take_while(|ancestor| ancestor != top);
            ensure!(!inner.any(Path::is_symlink), "{name:?} would be written through a symbolic link");
            let mode = fs::metadata(top.join(INDEX))?.permissions().mode() & 0o666;
            let mut write = || {
                fs::create_dir_all(directory)?;
                let mut file = tempfile::Builder::new().prefix(".hotfold-").tempfile_in(top)?;
                content.rewind()?;
                io::copy(&mut content, file.as_file_mut())?;
                file.as_file().set_permissions(Permissions::from_mode(mode))?;
                file.as_file().sync_all()?;
                file.persist(&path).map_err(io::Error::from)
            };
            write().with_context(|| format!("cannot write its {name:?}"))?;
        }
        Ok(())
    }

    /// Writes the whole archive again, compressed as it was.
    pub fn write_archive(self, out: &mut impl Write) -> Result<()> {
        let Base::Archive { compression, .. } = self.base else { bail!("a directory is not an archive") };
        let written = match compression {
            Compression::None => self.write_tar(out),
            Compression::Gzip => {
                let mut encoder = GzEncoder::new(out, flate2::Compression::default());
                self.write_tar(&mut encoder).and_then(|()| encoder.finish().map(drop))
            }
            Compression::Zstd => {
                let mut tar = scratch_file()?;
                self.write_tar(&mut tar).and_then(|()| tar.rewind()).and_then(|()| write_zstd(tar, out))
            }
        };
        written.context("cannot write the new archive")
    }

    fn write_tar(self, out: &mut impl Write) -> io::Result<()> {
        if let Base::Archive { tar, members, .. } = &self.base {
            let is_replaced = |member: &Member| self.added.iter().any(|added| Some(&added.0) == member.name.as_ref());
            for Member { whole, .. } in members.iter().filter(|member| !is_replaced(member)) {
                (&*tar).seek(SeekFrom::Start(whole.start))?;
                io::copy(&mut tar.chain(io::repeat(0)).take(whole.end - whole.start), out)?;
            }
        }
        let mut builder = tar::Builder::new(out);
        for (name, mut content) in self.added {
            let mut header = tar::Header::new_ustar();
            header.set_size(content.metadata()?.len());
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            content.rewind()?;
            builder.append_data(&mut header, name, content)?;
        }
        builder.finish()
    }
}

/// The encoder panics on an error of its reader or writer, so it gets memory for both, a frame at a time.
fn write_zstd(mut source: File, out: &mut impl Write) -> io::Result<()> {
    const FRAME_SIZE: u64 = 16 << 20;
    loop {
        let mut plain = Vec::new();
        if Read::by_ref(&mut source).take(FRAME_SIZE).read_to_end(&mut plain)? == 0 {
            return Ok(());
        }
        out.write_all(&ruzstd::encoding::compress_to_vec(&plain[..], ruzstd::encoding::CompressionLevel::Fastest))?;
    }
}
