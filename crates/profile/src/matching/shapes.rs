//! Compares the shapes that one function has in two builds.

use hotfold_program::{FunctionId, Program};
use hotfold_records::{CallSite, Shape};

pub(super) fn shape_of(program: &Program, id: FunctionId) -> Shape {
    program.shape(&program.body(id))
}

/// Whether block corresponds to block, edge to edge and call to call, though instructions may have changed.
pub(super) fn has_same_graph(old: &Shape, new: &Shape) -> bool {
    let blocks = || old.blocks.iter().zip(&new.blocks);
    let alike = blocks().filter(|(old, new)| old.features == new.features || old.size == new.size).count();
    let site = |site: &CallSite| (site.block, site.kind, site.callee.is_some());
    old.blocks.len() == new.blocks.len()
        && old.edges == new.edges
        && blocks().all(|(old, new)| old.condition == new.condition)
        && old.calls.iter().map(site).eq(new.calls.iter().map(site))
        && 2 * alike + 1 >= old.blocks.len()
}

/// The call sites of paired blocks, in order, wherever both blocks have as many direct ones or as many indirect ones.
pub(super) fn paired_calls<'a>(
    old: &'a Shape,
    new: &'a Shape,
    origins: &[Option<u32>],
) -> Vec<(&'a CallSite, &'a CallSite)> {
    let mut pairs = Vec::new();
    for news in new.calls.chunk_by(|a, b| a.block == b.block) {
        let Some(origin) = origins[news[0].block as usize] else { continue };
        let olds = &old.calls[old.calls.partition_point(|site| site.block < origin)..];
        let olds = &olds[..olds.partition_point(|site| site.block == origin)];
        for is_direct in [true, false] {
            let [olds, news] =
                [olds, news].map(|sites| sites.iter().filter(move |site| site.callee.is_some() == is_direct));
            if olds.clone().count() == news.clone().count() {
                pairs.extend(olds.zip(news));
            }
        }
    }
    pairs
}
