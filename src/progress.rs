/// Hears what a command is doing.
pub trait Progress: Sync {
    /// The phase with this name begins, and the one before it has ended.
    fn phase(&self, name: &'static str);

    /// A phase made of like steps has finished `done` of about `total`.
    fn step(&self, _done: usize, _total: usize) {}

    /// Runs `work`, during which another program may write to the terminal.
    fn suspended(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// A sentence about what a long command is going to do next.
    fn tell(&self, _sentence: &str) {}

    /// A sentence for the summary with which the command ends.
    fn summarize(&self, _sentence: &str) {}

    /// Something is amiss, and the command goes on.
    fn warn(&self, message: &str);
}

/// Ignores it all.
pub struct Silent;

impl Progress for Silent {
    fn phase(&self, _name: &'static str) {}

    fn warn(&self, _message: &str) {}
}
