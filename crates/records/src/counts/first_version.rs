//! The counters of version 1: one on every arrival, and on every edge whose count is not its source's.

use hotfold_base::{Malformed, Reader};

use super::scheme::{UNKNOWN, finish};
use crate::{EdgeKind, Shape, Tally};

/// `reader` is at the list of what the counters with these `values` count.
pub(super) fn decode(shape: &Shape, reader: &mut Reader, values: &[u64]) -> Result<Tally, Malformed> {
    let (mut arrivals, mut edges) = (vec![0; shape.blocks.len()], vec![None; shape.edges.len()]);
    for &value in values {
        let packed = reader.uleb()? as usize;
        match packed & 1 {
            0 => *arrivals.get_mut(packed >> 1).ok_or(UNKNOWN)? = value,
            _ => *edges.get_mut(packed >> 1).ok_or(UNKNOWN)? = Some(value),
        }
    }
    Ok(derive(shape, &arrivals, &edges))
}

/// A direct edge without a counter is its source's only way on, and carries its whole count. Such edges form no cycle.
///
/// Between an exclusive load and its store there can be no counter, even after a branch. There, the edges without one
/// share evenly what the others leave.
fn derive(shape: &Shape, arrivals: &[u64], counted: &[Option<u64>]) -> Tally {
    let mut tally = Tally { blocks: arrivals.to_vec(), ..Tally::zero(shape) };
    let carry = |tally: &mut Tally, edge: usize, count: u64| {
        let to = shape.edges[edge].to as usize;
        (tally.edges[edge], tally.blocks[to]) = (count, tally.blocks[to].saturating_add(count));
    };
    let mut awaited = vec![0u32; arrivals.len()];
    for (index, edge) in shape.edges.iter().enumerate() {
        match counted[index] {
            Some(count) => carry(&mut tally, index, count),
            None if edge.kind == EdgeKind::Table => {}
            None => awaited[edge.to as usize] += 1,
        }
    }
    let mut complete: Vec<_> = (0..arrivals.len()).filter(|&block| awaited[block] == 0).collect();
    while let Some(block) = complete.pop() {
        let direct = shape.edges_from(block as u32).filter(|&edge| shape.edges[edge].kind != EdgeKind::Table);
        let left = direct.clone().filter_map(|edge| counted[edge]).fold(tally.blocks[block], u64::saturating_sub);
        let onward = direct.filter(|&edge| counted[edge].is_none());
        let ways = onward.clone().count() as u64;
        for (edge, way) in onward.zip(0..) {
            let to = shape.edges[edge].to as usize;
            carry(&mut tally, edge, left / ways + u64::from(way < left % ways));
            awaited[to] -= 1;
            complete.extend((awaited[to] == 0).then_some(to));
        }
    }
    finish(shape, arrivals, tally)
}
