//! What the counters of one function count, and how its other counts follow from those.

use hotfold_base::{Malformed, Reader, Writer};

use crate::{EdgeKind, Shape, Tally};

pub(super) const UNKNOWN: Malformed = Malformed("a counter stands for nothing");

/// Blocks and edges are named by their index in the function's [`Shape`]. A *direct* edge is any but a table's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scheme {
    pub counters: Vec<Counter>,
    /// To be taken in this order. A direct edge that has neither a counter nor a step has no count.
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Edge(u32),
    /// The runs of this block that take no direct edge.
    Exit(u32),
    /// No count: the word that paces the recording of the call site with this index.
    Pace(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// All that the edges into this block carry goes on along its one direct edge, or else exits there.
    PassOn(u32),
    /// This edge carries what leaves its target, less what the other edges bring there.
    Rest(u32),
}

impl Scheme {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        for counter in &self.counters {
            out.uleb(match *counter {
                Counter::Edge(edge) => u64::from(edge) << 2,
                Counter::Exit(block) => u64::from(block) << 2 | 1,
                Counter::Pace(site) => u64::from(site) << 2 | 2,
            });
        }
        out.list(&self.steps, |out, step| {
            out.uleb(match *step {
                Step::PassOn(block) => u64::from(block) << 1,
                Step::Rest(edge) => u64::from(edge) << 1 | 1,
            });
        });
    }

    /// Every index in the result is in range.
    pub(super) fn decode(shape: &Shape, reader: &mut Reader, counters: usize) -> Result<Self, Malformed> {
        let below = |index: u32, count: usize| if (index as usize) < count { Ok(index) } else { Err(UNKNOWN) };
        let counters = (0..counters).map(|_| match reader.uleb32()? {
            packed if packed & 3 == 0 => below(packed >> 2, shape.edges.len()).map(Counter::Edge),
            packed if packed & 3 == 1 => below(packed >> 2, shape.blocks.len()).map(Counter::Exit),
            packed if packed & 3 == 2 => below(packed >> 2, shape.calls.len()).map(Counter::Pace),
            _ => Err(UNKNOWN),
        });
        let counters = counters.collect::<Result<_, _>>()?;
        let steps = reader.list(|reader| match reader.uleb32()? {
            packed if packed & 1 == 0 => below(packed >> 1, shape.blocks.len()).map(Step::PassOn),
            packed => below(packed >> 1, shape.edges.len()).map(Step::Rest),
        })?;
        Ok(Self { counters, steps })
    }

    /// The tally that these values of the counters stand for, direct calls included.
    pub fn derive(&self, shape: &Shape, values: &[u64]) -> Tally {
        let zeros = vec![0; shape.blocks.len()];
        let mut flow = Flow { shape, edges: vec![0; shape.edges.len()], entering: zeros.clone(), leaving: zeros };
        for (counter, &value) in self.counters.iter().zip(values) {
            match *counter {
                Counter::Edge(edge) => flow.carry(edge as usize, value),
                Counter::Exit(block) => flow.leave(block, value),
                Counter::Pace(_) => {}
            }
        }
        for &step in &self.steps {
            match step {
                Step::PassOn(block) => {
                    let first = shape.edges_from(block).next();
                    let count = flow.entering[block as usize];
                    match first.filter(|&edge| shape.edges[edge].kind != EdgeKind::Table) {
                        Some(edge) => flow.carry(edge, count),
                        None => flow.leave(block, count),
                    }
                }
                Step::Rest(edge) => {
                    let to = shape.edges[edge as usize].to as usize;
                    flow.carry(edge as usize, flow.leaving[to].saturating_sub(flow.entering[to]));
                }
            }
        }
        let sides = || flow.entering.iter().zip(&flow.leaving);
        let arrivals: Vec<_> = sides().map(|(&entering, &leaving)| leaving.saturating_sub(entering)).collect();
        let blocks = sides().map(|(&entering, &leaving)| entering.max(leaving)).collect();
        finish(shape, &arrivals, Tally { blocks, edges: flow.edges, ..Tally::default() })
    }
}

/// What is known so far.
struct Flow<'s> {
    shape: &'s Shape,
    edges: Vec<u64>,
    entering: Vec<u64>,
    leaving: Vec<u64>,
}

impl Flow<'_> {
    fn carry(&mut self, edge: usize, count: u64) {
        let to = self.shape.edges[edge].to as usize;
        (self.edges[edge], self.entering[to]) = (count, self.entering[to].saturating_add(count));
        self.leave(self.shape.edges[edge].from, count);
    }

    fn leave(&mut self, block: u32, count: u64) {
        self.leaving[block as usize] = self.leaving[block as usize].saturating_add(count);
    }
}

/// Adds the edges of tables and the direct calls. `arrivals` are the runs of each block that no direct edge brings.
pub(super) fn finish(shape: &Shape, arrivals: &[u64], mut tally: Tally) -> Tally {
    share_arrivals(shape, arrivals, &mut tally);
    tally.derive_direct_calls(shape);
    tally
}

/// Gives the arrivals at each case to the table jumps that lead there, in proportion to how often those ran.
fn share_arrivals(shape: &Shape, arrivals: &[u64], tally: &mut Tally) {
    let table_edges = || shape.edges.iter().enumerate().filter(|(_, edge)| edge.kind == EdgeKind::Table);
    let mut offered = vec![0u128; arrivals.len()];
    table_edges().for_each(|(_, edge)| offered[edge.to as usize] += u128::from(tally.blocks[edge.from as usize]));
    for (index, edge) in table_edges() {
        let (source, to) = (tally.blocks[edge.from as usize], edge.to as usize);
        tally.edges[index] = source.min((u128::from(arrivals[to]) * u128::from(source) / offered[to].max(1)) as u64);
    }
}
