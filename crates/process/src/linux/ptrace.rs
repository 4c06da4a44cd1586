//! ptrace, and the registers by which each machine makes a system call.

use std::io;

use libc::{c_int, c_void, pid_t};

use super::forked::checked;

const WORD: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tracee(pub pid_t);

/// Why a tracee has stopped.
pub(super) enum Stop {
    /// At the entry or the exit of a system call.
    Call,
    Filter,
    Exec,
    /// By a stopping signal, with all its threads.
    Group,
    /// It has started a process or a thread.
    Parent,
    /// By [`Tracee::interrupt`], or at its birth.
    Plain,
    /// It is about to get this signal.
    Signal(c_int),
}

impl Stop {
    /// `None` if the status tells of an end.
    pub fn of(status: c_int) -> Option<Self> {
        let signal = libc::WIFSTOPPED(status).then(|| libc::WSTOPSIG(status))?;
        Some(match status >> 16 {
            0 if signal == libc::SIGTRAP | 0x80 => Self::Call,
            0 => Self::Signal(signal),
            libc::PTRACE_EVENT_SECCOMP => Self::Filter,
            libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => Self::Parent,
            libc::PTRACE_EVENT_EXEC => Self::Exec,
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => Self::Group,
            _ => Self::Plain,
        })
    }
}

impl Tracee {
    /// # Safety
    /// `data` must point to what the request reads or writes in this process, if it does either.
    unsafe fn request(self, request: impl Into<i64>, address: u64, data: usize) -> io::Result<()> {
        // SAFETY: as the caller promises.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), self.0, address, data) }).map(drop)
    }

    /// For the requests whose data is a number.
    fn command(self, request: impl Into<i64>, data: c_int) -> io::Result<()> {
        // SAFETY: no pointer is involved.
        unsafe { self.request(request, 0, data as usize) }
    }

    pub fn seize(self, options: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE, options)
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT, 0)
    }

    pub fn detach(self, signal: c_int) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH, signal)
    }

    pub fn resume(self, signal: c_int, until_next_call: bool) -> io::Result<()> {
        self.command(if until_next_call { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT }, signal)
    }

    /// Leaves it stopped until it gets SIGCONT.
    pub fn listen(self) -> io::Result<()> {
        self.command(libc::PTRACE_LISTEN, 0)
    }

    pub fn event_message(self) -> io::Result<u64> {
        let mut message = 0u64;
        // SAFETY: the request writes one word.
        unsafe { self.request(libc::PTRACE_GETEVENTMSG, 0, &raw mut message as usize) }.map(|()| message)
    }

    pub fn registers(self) -> io::Result<Registers> {
        // SAFETY: the struct holds only integers.
        let mut registers = Registers(unsafe { std::mem::zeroed() });
        let size = self.transfer(libc::PTRACE_GETREGSET, &mut registers)?;
        if size == size_of::<Registers>() { Ok(registers) } else { Err(io::Error::other("a 32-bit process")) }
    }

    pub fn set_registers(self, mut registers: Registers) -> io::Result<()> {
        self.transfer(libc::PTRACE_SETREGSET, &mut registers).map(drop)
    }

    fn transfer(self, request: impl Into<i64>, registers: &mut Registers) -> io::Result<usize> {
        let mut area =
            libc::iovec { iov_base: (&raw mut registers.0).cast::<c_void>(), iov_len: size_of::<Registers>() };
        // SAFETY: the request touches the vector, and no more than the bytes that it describes.
        unsafe { self.request(request, libc::NT_PRSTATUS as u64, &raw mut area as usize) }.map(|()| area.iov_len)
    }

    pub fn word(self, address: u64) -> io::Result<u64> {
        let mut word = 0u64;
        // SAFETY: as a raw system call, the request writes one word.
        unsafe { self.request(libc::PTRACE_PEEKDATA, address, &raw mut word as usize) }.map(|()| word)
    }

    pub fn set_word(self, address: u64, word: u64) -> io::Result<()> {
        // SAFETY: the data is a number, and the address is the tracee's.
        unsafe { self.request(libc::PTRACE_POKEDATA, address, word as usize) }
    }

    /// Whole aligned words are read, so nothing beyond the string's last page is.
    pub fn string(self, address: u64) -> io::Result<Vec<u8>> {
        let (mut bytes, skipped) = (Vec::new(), address as usize % WORD);
        for at in (address - skipped as u64..).step_by(WORD).take(libc::PATH_MAX as usize / WORD + 1) {
            let word = self.word(at)?.to_ne_bytes();
            for &byte in &word[if at < address { skipped } else { 0 }..] {
                match byte {
                    0 => return Ok(bytes),
                    _ => bytes.push(byte),
                }
            }
        }
        Err(io::ErrorKind::InvalidFilename.into())
    }

    pub fn read(self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        Ok(self.words_around(address, length)?.as_flattened()[address as usize % WORD..][..length].into())
    }

    /// Leaves the bytes around them as they are.
    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let (mut words, skipped) = (self.words_around(address, bytes.len())?, address as usize % WORD);
        words.as_flattened_mut()[skipped..][..bytes.len()].copy_from_slice(bytes);
        let addresses = (address - skipped as u64..).step_by(WORD);
        addresses.zip(words).try_for_each(|(at, word)| self.set_word(at, u64::from_ne_bytes(word)))
    }

    fn words_around(self, address: u64, length: usize) -> io::Result<Vec<[u8; WORD]>> {
        let skipped = address as usize % WORD;
        let addresses = (address - skipped as u64..).step_by(WORD).take((skipped + length).div_ceil(WORD));
        addresses.map(|at| self.word(at).map(u64::to_ne_bytes)).collect()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Registers(libc::user_regs_struct);

#[cfg(target_arch = "x86_64")]
impl Registers {
    pub const SYSTEM_CALL: &[u8] = &[0x0f, 0x05];

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    pub fn argument(&mut self, index: usize) -> &mut u64 {
        let libc::user_regs_struct { rdi, rsi, rdx, r10, .. } = &mut self.0;
        match index {
            0 => rdi,
            1 => rsi,
            2 => rdx,
            _ => r10,
        }
    }

    /// The number of the call that the next system call instruction makes.
    pub fn next_call(&mut self) -> &mut u64 {
        &mut self.0.rax
    }

    pub fn result(&mut self) -> &mut u64 {
        &mut self.0.rax
    }
}

#[cfg(target_arch = "aarch64")]
impl Registers {
    pub const SYSTEM_CALL: &[u8] = &0xd400_0001u32.to_le_bytes();

    pub fn pc(&self) -> u64 {
        self.0.pc
    }

    pub fn sp(&self) -> u64 {
        self.0.sp
    }

    pub fn argument(&mut self, index: usize) -> &mut u64 {
        &mut self.0.regs[index]
    }

    /// The number of the call that the next system call instruction makes.
    pub fn next_call(&mut self) -> &mut u64 {
        &mut self.0.regs[8]
    }

    pub fn result(&mut self) -> &mut u64 {
        &mut self.0.regs[0]
    }
}
