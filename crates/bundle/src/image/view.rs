//! The file system that a container sees: an image's layers on top of each other.
//!
//! A file that a later layer deletes or overwrites must not come back, and a hard link keeps the content that its
//! target had at the time. The rules are those of the OCI image specification's layer changesets.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use tar::{EntryType, Header};

use crate::{Bundle, Entry, State};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// As in Linux.
const MOST_SYMLINKS: usize = 40;

/// What a tar entry says of a file, but for its name and content.
pub(super) struct Attributes {
    pub header: Header,
    /// `None` if they cannot be read.
    pub extensions: Option<Vec<(String, Vec<u8>)>>,
}

/// A file that the bundle is about. Its hard links share it.
pub(super) struct Known<'a> {
    pub entry: &'a Entry,
    pub state: State,
    pub attributes: Attributes,
}

pub(super) enum Node<'a> {
    Directory(Box<Attributes>),
    Symlink(PathBuf),
    Known(Rc<Known<'a>>),
    Other,
}

pub(super) struct View<'a> {
    bundle: &'a Bundle,
    /// By path from the root, each with the number of the layer that it comes from.
    nodes: BTreeMap<PathBuf, (Node<'a>, usize)>,
    layers: usize,
}

impl<'a> View<'a> {
    pub fn new(bundle: &'a Bundle) -> Self {
        Self { bundle, nodes: BTreeMap::new(), layers: 0 }
    }

    pub fn get(&self, path: &Path) -> Option<&Node<'a>> {
        self.nodes.get(path).map(|node| &node.0)
    }

    /// In the order of their paths.
    pub fn known_files(&self) -> impl Iterator<Item = (&Path, &Rc<Known<'a>>)> {
        self.nodes
            .iter()
            .filter_map(|(path, (node, _))| if let Node::Known(file) = node { Some((&**path, file)) } else { None })
    }

    pub fn add_layer(&mut self, tar: impl Read) -> Result<()> {
        self.layers += 1;
        for entry in tar::Archive::new(tar).entries()? {
            let mut entry = entry?;
            let name = entry.path()?.into_owned();
            self.add(&name, &mut entry).with_context(|| format!("its entry {name:?}"))?;
        }
        Ok(())
    }

    fn add(&mut self, name: &Path, entry: &mut tar::Entry<impl Read>) -> Result<()> {
        let Some(path) = self.resolve(name)? else { return Ok(()) };
        let base = path.file_name().unwrap_or_default().as_bytes();
        if let Some(hidden) = base.strip_prefix(WHITEOUT) {
            // A whiteout hides only what lower layers have, wherever it stands in its own.
            let (directory, layer) = (path.parent().unwrap_or(&path), self.layers);
            let top = if base == OPAQUE { directory.into() } else { directory.join(OsStr::from_bytes(hidden)) };
            self.remove(&top, |path, from| from < layer && path != directory);
            return Ok(());
        }
        let node = match entry.header().entry_type() {
            EntryType::XGlobalHeader => return Ok(()),
            EntryType::Directory => Node::Directory(attributes_of(entry)?.into()),
            EntryType::Symlink => Node::Symlink(entry.link_name()?.unwrap_or_default().into()),
            EntryType::Link => {
                match self.resolve(&entry.link_name()?.unwrap_or_default())?.and_then(|it| self.get(&it)) {
                    Some(Node::Known(file)) => Node::Known(Rc::clone(file)),
                    Some(Node::Symlink(target)) => Node::Symlink(target.clone()),
                    _ => Node::Other,
                }
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                match self.bundle.recognise(entry.size(), || Ok(&mut *entry))? {
                    Some((known, state)) => {
                        Node::Known(Known { entry: known, state, attributes: attributes_of(entry)? }.into())
                    }
                    None => Node::Other,
                }
            }
            _ => Node::Other,
        };
        if !matches!(node, Node::Directory(_)) {
            self.remove(&path, |_, _| true);
        }
        self.nodes.insert(path, (node, self.layers));
        Ok(())
    }

    /// Removes those of `top` and all below it that `is_doomed` picks by path and layer.
    fn remove(&mut self, top: &Path, is_doomed: impl Fn(&Path, usize) -> bool) {
        let from_top = self.nodes.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
        let subtree = from_top.take_while(|(path, _)| path.starts_with(top));
        let doomed: Vec<_> = subtree.filter(|(path, node)| is_doomed(path, node.1)).map(|it| it.0.clone()).collect();
        doomed.iter().for_each(|path| _ = self.nodes.remove(path));
    }

    /// Where an entry lands: symbolic links among its directories are followed, inside the image. `None` for the root.
    fn resolve(&self, name: &Path) -> Result<Option<PathBuf>> {
        if name.components().any(|part| part == Component::ParentDir) {
            bail!("a path with `..` could be unpacked outside the container");
        }
        let Some((directory, base)) = name.parent().zip(name.file_name()) else { return Ok(None) };
        let mut budget = MOST_SYMLINKS;
        Ok(Some(self.follow(PathBuf::new(), directory, &mut budget)?.join(base)))
    }

    fn follow(&self, mut at: PathBuf, way: &Path, budget: &mut usize) -> Result<PathBuf> {
        for part in way.components() {
            match part {
                Component::RootDir | Component::Prefix(_) => at.clear(),
                Component::CurDir => {}
                Component::ParentDir => _ = at.pop(),
                Component::Normal(name) => {
                    at.push(name);
                    if let Some(Node::Symlink(target)) = self.get(&at) {
                        *budget = budget.checked_sub(1).context("its symbolic links form a loop")?;
                        at.pop();
                        at = self.follow(at, target, budget)?;
                    }
                }
            }
        }
        Ok(at)
    }
}

fn attributes_of(entry: &mut tar::Entry<impl Read>) -> io::Result<Attributes> {
    let owned = |it: io::Result<tar::PaxExtension>| {
        it.ok().and_then(|it| Some((it.key().ok()?.into(), it.value_bytes().into())))
    };
    let extensions = entry.pax_extensions()?.into_iter().flatten().map(owned).collect();
    Ok(Attributes { header: entry.header().clone(), extensions })
}
