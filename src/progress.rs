/// Hears what a command is doing.
pub trait Progress: Sync {
    /// The phase with this name begins, and the one before it has ended.
    fn phase(&self, name: &'static str);

    /// Runs `work`, during which another program may write to the terminal.
    fn suspended(&self, work: &mut dyn FnMut()) {
        work();
    }

    fn warn(&self, message: &str);
}

/// Ignores it all.
pub struct Silent;

impl Progress for Silent {
    fn phase(&self, _name: &'static str) {}

    fn warn(&self, _message: &str) {}
}
