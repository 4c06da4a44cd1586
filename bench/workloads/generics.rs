//! Generic code for the compiler to instantiate, with other types and collections under each feature.

use std::collections::*;
use std::fmt::Debug;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Tree<T> {
    Leaf(T),
    Fork(Box<[Tree<T>; 2]>),
}

fn grow<T: Clone>(items: &[T]) -> Tree<T> {
    match items.split_at(items.len() / 2) {
        ([], [only]) => Tree::Leaf(only.clone()),
        (left, right) => Tree::Fork(Box::new([grow(left), grow(right)])),
    }
}

#[cfg(feature = "train")]
fn exercise<T: Clone + Debug + Ord + std::hash::Hash>(make: impl Fn(u8) -> T) {
    let mut counts = BTreeMap::<_, usize>::new();
    (0..40).for_each(|n| *counts.entry(make(n % 7)).or_default() += 1);
    let mut queue: VecDeque<_> = counts.keys().cloned().collect();
    queue.make_contiguous().sort_by(|a, b| counts[b].cmp(&counts[a]));
    println!("{:?} {}", grow(queue.make_contiguous()), queue.iter().collect::<HashSet<_>>().len());
}

#[cfg(not(feature = "train"))]
fn exercise<T: Clone + Debug + Ord + std::hash::Hash>(make: impl Fn(u8) -> T) {
    let positions: HashMap<_, _> = (0..30).map(|n| (make(n % 11), n)).collect();
    let mut items = positions.keys().cloned().collect::<BinaryHeap<_>>().into_sorted_vec();
    items.sort_unstable_by_key(|item| positions[item]);
    println!("{:#?}", items.chunks(3).map(grow).collect::<BTreeSet<_>>());
}

fn main() {
    if cfg!(feature = "train") {
        exercise(|n| n.to_string());
        exercise(|n| (u64::from(n), char::from(n)));
    } else {
        exercise(|n| vec![n; 2]);
        exercise(|n| Some(i32::from(n)).filter(|n| n % 3 > 0));
    }
}
