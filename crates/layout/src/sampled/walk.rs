//! A random walk on a flow graph: how often it visits each node, and what it collects from a node onward.
//!
//! Both are linear systems in the matrix of probabilities, and one sparse LU factorization solves them. Nodes are
//! eliminated in postorder. A node's row then comes down to the loop headers around it, so the work is the number of
//! edges times the depth of nesting.

use std::collections::BTreeSet;

/// The chance that a walk ends at any step, which bounds the visits to a loop that has no way out.
const LEAK: f64 = 1e-9;
/// A row keeps at most this many headers. Only a large tangle of irreducible loops has more, and loses some flow.
const MAX_HEADERS: usize = 48;

/// The rows of a sparse matrix.
struct Rows {
    starts: Vec<usize>,
    entries: Vec<(usize, f64)>,
}

impl Rows {
    fn new() -> Self {
        Self { starts: vec![0], entries: Vec::new() }
    }

    fn push(&mut self, columns: impl Iterator<Item = usize>) {
        self.entries.extend(columns.map(|column| (column, 0.0)));
        self.starts.push(self.entries.len());
    }

    fn row(&self, row: usize) -> &[(usize, f64)] {
        &self.entries[self.starts[row]..self.starts[row + 1]]
    }

    fn row_mut(&mut self, row: usize) -> &mut [(usize, f64)] {
        &mut self.entries[self.starts[row]..self.starts[row + 1]]
    }

    fn dot(&self, row: usize, vector: &[f64]) -> f64 {
        self.row(row).iter().map(|&(column, value)| value * vector[column]).sum()
    }
}

/// All but `ranks` is indexed by rank, which is a node's position in postorder.
pub(super) struct Walk {
    /// `None` for a node that the walk cannot reach.
    ranks: Vec<Option<usize>>,
    /// Sorted: the rank that a step leaves, the one that it leads to, and the index of its probability.
    steps: Vec<(usize, usize, usize)>,
    /// The factors of the matrix: what lies ahead of a node, the headers that it leads back to, and the diagonal.
    ahead: Rows,
    headers: Rows,
    repeats: Vec<f64>,
    visits: Vec<f64>,
}

impl Walk {
    /// `start` is the highest node. A step that leads nowhere ends the walk.
    pub fn new(start: usize, steps: impl Iterator<Item = (usize, Option<usize>)>) -> Self {
        let mut steps: Vec<_> = steps.enumerate().filter_map(|(index, (from, to))| Some((from, to?, index))).collect();
        steps.sort_unstable();
        let ranks = postorder_ranks(start, &steps);
        let mut steps: Vec<_> = steps.iter().filter_map(|&(from, to, i)| Some((ranks[from]?, ranks[to]?, i))).collect();
        steps.sort_unstable();

        let nodes = ranks.iter().flatten().count();
        let (mut ahead, mut headers) = (Rows::new(), Rows::new());
        let mut rest = &steps[..];
        for rank in 0..nodes {
            let mut columns: BTreeSet<_> = take_steps_from(&mut rest, rank).iter().map(|&(_, to, _)| to).collect();
            ahead.push(std::iter::from_fn(|| {
                let next = columns.first().copied().filter(|&next| next < rank)?;
                columns.pop_first();
                columns.extend(headers.row(next).iter().map(|&(header, _)| header));
                Some(next)
            }));
            headers.push(columns.into_iter().filter(|&column| column > rank).take(MAX_HEADERS));
        }
        Self { ranks, steps, ahead, headers, repeats: vec![0.0; nodes], visits: vec![0.0; nodes] }
    }

    /// Takes a probability for each step that was given to [`Walk::new`].
    pub fn set_probabilities(&mut self, probabilities: &[f64]) {
        let nodes = self.visits.len();
        let mut row = vec![0.0; nodes];
        let mut rest = &self.steps[..];
        for rank in 0..nodes {
            // Headers that an earlier row had no room for have left their values behind.
            self.ahead.row(rank).iter().chain(self.headers.row(rank)).for_each(|&(column, _)| row[column] = 0.0);
            row[rank] = 0.0;
            for &(_, to, index) in take_steps_from(&mut rest, rank) {
                row[to] += probabilities[index] * (1.0 - LEAK);
            }
            for (next, weight) in self.ahead.row_mut(rank) {
                *weight = row[*next] * self.repeats[*next];
                self.headers.row(*next).iter().for_each(|&(header, chance)| row[header] += *weight * chance);
            }
            self.repeats[rank] = (1.0 - row[rank]).max(LEAK).recip();
            self.headers.row_mut(rank).iter_mut().for_each(|(header, chance)| *chance = row[*header]);
        }

        self.visits.fill(0.0);
        self.visits[nodes - 1] = 1.0;
        for rank in (0..nodes).rev() {
            self.ahead.row(rank).iter().for_each(|&(next, weight)| self.visits[next] += weight * self.visits[rank]);
        }
    }

    /// How often one walk is expected to visit the node.
    pub fn visits(&self, node: usize) -> f64 {
        self.ranks[node].map_or(0.0, |rank| self.visits[rank])
    }

    /// For each node, the sum of `per_visit` that a walk is expected to collect from there on.
    pub fn onward_totals(&self, per_visit: &[f64]) -> Vec<f64> {
        let mut totals = vec![0.0; self.visits.len()];
        for (rank, &value) in self.ranks.iter().zip(per_visit) {
            rank.iter().for_each(|&rank| totals[rank] = value);
        }
        for rank in 0..totals.len() {
            totals[rank] += self.ahead.dot(rank, &totals);
        }
        for rank in (0..totals.len()).rev() {
            totals[rank] = (totals[rank] + self.headers.dot(rank, &totals)) * self.repeats[rank];
        }
        self.ranks.iter().map(|rank| rank.map_or(0.0, |rank| totals[rank])).collect()
    }
}

/// Splits off the leading steps that leave `from`.
fn take_steps_from<'a>(steps: &mut &'a [(usize, usize, usize)], from: usize) -> &'a [(usize, usize, usize)] {
    let taken;
    (taken, *steps) = steps.split_at(steps.iter().take_while(|step| step.0 == from).count());
    taken
}

fn postorder_ranks(start: usize, sorted_steps: &[(usize, usize, usize)]) -> Vec<Option<usize>> {
    let first_step = |node| sorted_steps.partition_point(|step| step.0 < node);
    let (mut ranks, mut seen, mut finished) = (vec![None; start + 1], vec![false; start + 1], 0);
    let mut path = vec![(start, first_step(start))];
    while let Some((node, step)) = path.pop() {
        match sorted_steps.get(step) {
            Some(&(from, to, _)) if from == node => {
                path.push((node, step + 1));
                if !std::mem::replace(&mut seen[to], true) {
                    path.push((to, first_step(to)));
                }
            }
            _ => (ranks[node], finished) = (Some(finished), finished + 1),
        }
    }
    ranks
}
