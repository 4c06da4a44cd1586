//! Minimum-cost circulation, by shortest paths.
//!
//! Every arc starts at its measured flow, which costs nothing but leaves nodes with a surplus or a deficit. Rounds
//! alternate: all deficits are moved towards their nearest surplus, then all surpluses towards their nearest deficit.
//! Imbalances that meet cancel or travel on as one, so few rounds are needed, even around a large switch. Node
//! potentials keep all costs non-negative, which Dijkstra's search needs and which proves the result the cheapest.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// An arc of unbounded capacity, whose cost grows with the distance of its flow from `measured`.
pub(super) struct Arc {
    pub from: u32,
    pub to: u32,
    pub measured: u64,
    /// The cost of each unit above `measured`, and of each unit below.
    pub raise: i64,
    pub lower: i64,
}

/// An arc, taken in its own direction or against it.
#[derive(Clone, Copy)]
struct Step {
    arc: u32,
    forward: bool,
}

impl Step {
    fn reversed_if(self, reverse: bool) -> Self {
        Self { forward: self.forward != reverse, ..self }
    }
}

pub(super) struct Network {
    arcs: Vec<Arc>,
    /// Wide enough for any sum of counts.
    flows: Vec<i128>,
    /// The steps that lead away from each node.
    steps: Vec<Vec<Step>>,
}

/// The shortest paths from a set of roots.
struct Paths {
    distance: Vec<i64>,
    came_by: Vec<Option<Step>>,
    /// The nodes that were reached, nearest first.
    reached: Vec<usize>,
}

impl Paths {
    /// The last step of each path and the node where it ends, before any step that leads up to it.
    fn farthest_first(&self) -> impl Iterator<Item = (usize, Step)> {
        self.reached.iter().rev().filter_map(|&node| Some((node, self.came_by[node]?)))
    }
}

impl Network {
    pub fn new(nodes: usize, arcs: Vec<Arc>) -> Self {
        let mut steps = vec![Vec::new(); nodes];
        for (arc, ends) in (0..).zip(&arcs) {
            steps[ends.from as usize].push(Step { arc, forward: true });
            steps[ends.to as usize].push(Step { arc, forward: false });
        }
        Self { flows: arcs.iter().map(|arc| arc.measured.into()).collect(), arcs, steps }
    }

    pub fn flows(&self) -> impl Iterator<Item = u64> {
        self.flows.iter().map(|&flow| flow.try_into().unwrap_or(u64::MAX))
    }

    /// Where the step starts, and where it leads.
    fn ends(&self, step: Step) -> (usize, usize) {
        let Arc { from, to, .. } = self.arcs[step.arc as usize];
        if step.forward { (from as usize, to as usize) } else { (to as usize, from as usize) }
    }

    /// What the next unit along the step costs, and how many can go at that cost.
    fn residual(&self, step: Step) -> (i64, i128) {
        let (arc, flow) = (&self.arcs[step.arc as usize], self.flows[step.arc as usize]);
        let above = flow - i128::from(arc.measured);
        match step.forward {
            true if above < 0 => (-arc.lower, -above),
            true => (arc.raise, i128::MAX),
            false if above > 0 => (-arc.raise, above),
            false => (arc.lower, flow),
        }
    }

    /// Changes the flows, as cheaply as possible, until every node passes on what it receives.
    pub fn balance(&mut self) {
        let mut surplus = vec![0; self.steps.len()];
        for (arc, flow) in self.arcs.iter().zip(&self.flows) {
            surplus[arc.from as usize] -= flow;
            surplus[arc.to as usize] += flow;
        }
        let mut potential = vec![0; surplus.len()];
        // A surplus can always go back the way it came, so each round cancels something.
        for sign in [1, -1].into_iter().cycle() {
            if surplus.iter().all(|&surplus| surplus == 0) {
                break;
            }
            self.gather(sign, &mut surplus, &mut potential);
        }
    }

    /// One round. Imbalances of the given sign stay put, and those of the other sign move towards them.
    fn gather(&mut self, sign: i8, surplus: &mut [i128], potential: &mut [i64]) {
        let reduced_cost = |step: Step| {
            let step = step.reversed_if(sign < 0);
            let ((cost, room), (from, to)) = (self.residual(step), self.ends(step));
            (room > 0).then(|| cost + potential[from] - potential[to])
        };
        let roots = (0..surplus.len()).filter(|&node| surplus[node].signum() == sign.into());
        let paths = self.shortest_paths(roots, reduced_cost);
        let farthest = paths.reached.last().map_or(0, |&node| paths.distance[node]);
        for (potential, &distance) in potential.iter_mut().zip(&paths.distance) {
            *potential += i64::from(sign) * distance.min(farthest);
        }
        for (node, step) in paths.farthest_first() {
            let step = step.reversed_if(sign < 0);
            let ((_, room), (from, to)) = (self.residual(step), self.ends(step));
            let sent = (-i128::from(sign) * surplus[node]).clamp(0, room);
            self.flows[step.arc as usize] += if step.forward { sent } else { -sent };
            surplus[from] -= sent;
            surplus[to] += sent;
        }
    }

    /// A step without a `length` cannot be taken.
    fn shortest_paths(&self, roots: impl Iterator<Item = usize>, length: impl Fn(Step) -> Option<i64>) -> Paths {
        let nodes = self.steps.len();
        let mut paths = Paths { distance: vec![i64::MAX; nodes], came_by: vec![None; nodes], reached: Vec::new() };
        let mut frontier = BinaryHeap::new();
        // Most steps are free, and the nodes behind those need no sorting.
        let mut nearest: Vec<_> = roots.map(|root| (0, root)).collect();
        nearest.iter().for_each(|&(_, root)| paths.distance[root] = 0);
        while let Some((distance, node)) = nearest.pop().or_else(|| frontier.pop().map(|Reverse(next)| next)) {
            if distance > paths.distance[node] {
                continue;
            }
            paths.reached.push(node);
            for (step, length) in self.steps[node].iter().filter_map(|&step| Some((step, length(step)?))) {
                let (further, next) = (distance + length, self.ends(step).1);
                if further < paths.distance[next] {
                    (paths.distance[next], paths.came_by[next]) = (further, Some(step));
                    if length == 0 { nearest.push((further, next)) } else { frontier.push(Reverse((further, next))) }
                }
            }
        }
        paths
    }

    /// A loop can carry flow although none enters it. Sends one unit from `outside` through each such loop and back.
    pub fn join_islands(&mut self, outside: u32) {
        let outside = outside as usize;
        let mut reached = vec![false; self.steps.len()];
        self.mark_reached(outside, &mut reached);
        let mut islands = Vec::new();
        for (arc, &flow) in self.arcs.iter().zip(&self.flows) {
            if flow > 0 && !reached[arc.from as usize] {
                islands.push(arc.from as usize);
                self.mark_reached(arc.from as usize, &mut reached);
            }
        }
        if islands.is_empty() {
            return;
        }
        let trees = [true, false].map(|forward| self.cheapest_paths(outside, forward));
        islands.retain(|&node| trees.iter().all(|tree| tree.came_by[node].is_some()));
        for tree in trees {
            let mut units = vec![0; self.steps.len()];
            islands.iter().for_each(|&node| units[node] = 1);
            for (node, step) in tree.farthest_first() {
                self.flows[step.arc as usize] += units[node];
                units[self.ends(step).0] += units[node];
            }
        }
    }

    /// The paths from `root` to every node, or from every node to it, that keep to arcs with flow where they can.
    fn cheapest_paths(&self, root: usize, forward: bool) -> Paths {
        let length = |Step { arc, .. }| if self.flows[arc as usize] > 0 { 0 } else { self.arcs[arc as usize].raise };
        self.shortest_paths([root].into_iter(), |step| (step.forward == forward).then(|| length(step)))
    }

    fn mark_reached(&self, start: usize, reached: &mut [bool]) {
        let mut pending = vec![start];
        while let Some(node) = pending.pop() {
            if !std::mem::replace(&mut reached[node], true) {
                let flowing = self.steps[node].iter().filter(|step| step.forward && self.flows[step.arc as usize] > 0);
                pending.extend(flowing.map(|&step| self.ends(step).1));
            }
        }
    }
}
