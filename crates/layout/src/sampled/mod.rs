//! The flow of a function, estimated from samples of where its time went.
//!
//! Samples are too few and too noisy to be taken as counts: most blocks that ran have none. So the function is
//! modelled as a random walk, which conserves flow whatever its branch probabilities are, and the cheapest such flow is
//! sought. Its cost has two parts, both negative log-likelihoods:
//!
//! - A block's samples should be near its executions times its cost. The distribution is a negative binomial, since
//!   the cost is only a guess: a thousand samples prove little more than twenty.
//! - A branch should keep to its static likelihood, under a Dirichlet prior.
//!
//! Linear costs, as in [`crate::infer_flow`], send all flow down one path and leave the others cold. These are convex
//! in the flow, so a block without samples gets the share that it probably had.

mod walk;

use walk::Walk;

/// The negative binomial's shape: the most evidence that the samples of one block can amount to.
const SAMPLE_TRUST: f64 = 6.0;
/// How many samples a static likelihood is worth.
const PRIOR_TRUST: f64 = 0.6;
/// Likelihoods are raised to this, so that samples can overrule any of them.
const MIN_LIKELIHOOD: f64 = 1e-6;
const ITERATIONS: usize = 25;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SampledBlock {
    pub samples: f32,
    /// The time that one execution is expected to take, in any unit.
    pub cost: f32,
    /// The share of the function's invocations that is expected to start here.
    pub entry_likelihood: f32,
    /// The share of its executions that is expected to leave the function.
    pub exit_likelihood: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LikelyEdge {
    pub from: u32,
    pub to: u32,
    /// The share of its source's executions that is expected to take it.
    pub likelihood: f32,
    /// Time that taking it adds to the block that it leads to.
    pub cost: f32,
}

/// Executions, in the order of the input. A flow of one through a block of cost one stands for one sample.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    pub invocations: f64,
    pub blocks: Vec<f64>,
    pub edges: Vec<f64>,
}

impl Estimate {
    pub fn scale(&mut self, factor: f64) {
        self.blocks.iter_mut().chain(&mut self.edges).chain([&mut self.invocations]).for_each(|flow| *flow *= factor);
    }
}

/// The flow of one invocation, by the likelihoods alone.
pub fn expected_flow(blocks: &[SampledBlock], edges: &[LikelyEdge]) -> Estimate {
    Fit::new(blocks, edges).estimate()
}

/// The flow that best explains the samples.
///
/// # Panics
/// If an edge names a block that does not exist.
pub fn fit_samples(blocks: &[SampledBlock], edges: &[LikelyEdge]) -> Estimate {
    let mut fit = Fit::new(blocks, edges);
    let samples: f64 = blocks.iter().map(|block| f64::from(block.samples)).sum();
    fit.invocations = samples / fit.expected_samples().iter().sum::<f64>().max(f64::EPSILON);
    if samples > 0.0 {
        fit.descend();
    }
    fit.estimate()
}

/// One way to go on from a node of the walk. The nodes are the blocks, then one for the caller.
#[derive(Clone, Copy)]
struct Choice {
    from: usize,
    /// `None` for leaving the function.
    to: Option<usize>,
    likelihood: f64,
    cost: f64,
}

struct Fit<'a> {
    blocks: &'a [SampledBlock],
    edge_count: usize,
    /// The edges, then the entries and exits.
    choices: Vec<Choice>,
    /// What is being fitted: a probability for each choice, and the number of walks.
    probabilities: Vec<f64>,
    invocations: f64,
    walk: Walk,
}

impl<'a> Fit<'a> {
    fn new(blocks: &'a [SampledBlock], edges: &[LikelyEdge]) -> Self {
        let caller = blocks.len();
        let choice = |from, to, likelihood: f32, cost: f32| Choice {
            from,
            to,
            likelihood: f64::from(likelihood).max(MIN_LIKELIHOOD),
            cost: cost.into(),
        };
        let mut choices: Vec<_> =
            edges.iter().map(|e| choice(e.from as usize, Some(e.to as usize), e.likelihood, e.cost)).collect();
        for (index, block) in blocks.iter().enumerate() {
            choices.extend(
                (block.entry_likelihood > 0.0).then(|| choice(caller, Some(index), block.entry_likelihood, 0.0)),
            );
            choices.extend((block.exit_likelihood > 0.0).then(|| choice(index, None, block.exit_likelihood, 0.0)));
        }
        let walk = Walk::new(caller, choices.iter().map(|choice| (choice.from, choice.to)));
        let probabilities = choices.iter().map(|choice| choice.likelihood).collect();
        let mut fit = Self { blocks, edge_count: edges.len(), choices, probabilities, invocations: 1.0, walk };
        fit.update_walk();
        fit.choices.iter_mut().zip(&fit.probabilities).for_each(|(choice, &normalized)| choice.likelihood = normalized);
        fit
    }

    /// For each node, the sum of `value` over its choices, weighted by their probabilities.
    fn mean(&self, value: impl Fn(&Choice) -> f64) -> Vec<f64> {
        let mut means = vec![0.0; self.blocks.len() + 1];
        for (choice, probability) in self.choices.iter().zip(&self.probabilities) {
            means[choice.from] += probability * value(choice);
        }
        means
    }

    fn update_walk(&mut self) {
        let totals = self.mean(|_| 1.0);
        for (choice, probability) in self.choices.iter().zip(&mut self.probabilities) {
            *probability /= totals[choice.from];
        }
        self.walk.set_probabilities(&self.probabilities);
    }

    fn choice_flows(&self) -> impl Iterator<Item = f64> {
        let flow =
            |(choice, probability): (&Choice, &f64)| self.invocations * self.walk.visits(choice.from) * probability;
        self.choices.iter().zip(&self.probabilities).map(flow)
    }

    fn block_flows(&self) -> impl Iterator<Item = f64> {
        (0..self.blocks.len()).map(|block| self.invocations * self.walk.visits(block))
    }

    fn estimate(&self) -> Estimate {
        let edges = self.choice_flows().take(self.edge_count).collect();
        Estimate { invocations: self.invocations, blocks: self.block_flows().collect(), edges }
    }

    fn expected_samples(&self) -> Vec<f64> {
        let mut expected: Vec<_> =
            self.block_flows().zip(self.blocks).map(|(flow, b)| flow * f64::from(b.cost)).collect();
        for (choice, flow) in self.choices.iter().zip(self.choice_flows()) {
            choice.to.into_iter().for_each(|to| expected[to] += flow * choice.cost);
        }
        expected
    }

    /// How the cost changes with the logarithm of the invocations, and with that of each choice's weight.
    fn slopes(&self) -> (f64, Vec<f64>) {
        // The price of one more expected sample in each block.
        let price = |(expected, block): (f64, &SampledBlock)| {
            SAMPLE_TRUST * (expected - f64::from(block.samples)) / (expected.max(1e-100) * (SAMPLE_TRUST + expected))
        };
        let prices: Vec<_> = self.expected_samples().into_iter().zip(self.blocks).map(price).collect();
        let toll = |choice: &Choice| choice.to.map_or(0.0, |to| prices[to] * choice.cost);
        let mut per_visit = self.mean(toll);
        for ((sum, price), block) in per_visit.iter_mut().zip(&prices).zip(self.blocks) {
            *sum += price * f64::from(block.cost);
        }
        let onward = self.walk.onward_totals(&per_visit);
        let value = |choice: &Choice| toll(choice) + choice.to.map_or(0.0, |to| onward[to]);
        let means = self.mean(value);
        let slopes =
            self.choices.iter().zip(self.choice_flows()).zip(&self.probabilities).map(|((choice, flow), p)| {
                flow * (value(choice) - means[choice.from]) + PRIOR_TRUST * (p - choice.likelihood)
            });
        (self.invocations * onward[self.blocks.len()], slopes.collect())
    }

    fn descend(&mut self) {
        let mut strides = vec![Stride::default(); self.choices.len()];
        let mut invocations_stride = Stride::default();
        for _ in 0..ITERATIONS {
            let (invocations_slope, slopes) = self.slopes();
            self.invocations *= invocations_stride.factor(invocations_slope);
            for ((probability, stride), slope) in self.probabilities.iter_mut().zip(&mut strides).zip(slopes) {
                *probability *= stride.factor(slope);
            }
            self.update_walk();
        }
    }
}

/// Resilient descent (Rprop) on one variable. Slopes span many orders of magnitude, so only their sign is used: the
/// stride grows while that stays the same, and shrinks when it changes.
#[derive(Clone)]
struct Stride {
    length: f64,
    last_slope: f64,
}

impl Default for Stride {
    fn default() -> Self {
        Self { length: 0.15, last_slope: 0.0 }
    }
}

impl Stride {
    const GROWTH: f64 = 1.25;
    const SHRINKAGE: f64 = 0.5;
    const MAX_LENGTH: f64 = 1.0;
    /// A slope below this is rounding error.
    const FLAT: f64 = 1e-9;

    /// What to multiply the variable by.
    fn factor(&mut self, slope: f64) -> f64 {
        let agreement = slope * std::mem::replace(&mut self.last_slope, slope);
        if agreement < 0.0 {
            (self.length, self.last_slope) = (self.length * Self::SHRINKAGE, 0.0);
        } else if agreement > 0.0 {
            self.length = (self.length * Self::GROWTH).min(Self::MAX_LENGTH);
        }
        match self.last_slope {
            slope if slope > Self::FLAT => (1.0 + self.length).recip(),
            slope if slope < -Self::FLAT => 1.0 + self.length,
            _ => 1.0,
        }
    }
}
