//! The lines and fields of a text profile, however it was saved.

use std::io::{self, BufRead};

use crate::ReadError;

/// Far beyond the longest mangled name, and small enough to refuse a file without line ends early.
const MAX_LINE_LENGTH: usize = 16 << 20;
/// How much of a bad field a message shows.
const MAX_QUOTED_LENGTH: usize = 60;

/// Splits at LF, CRLF or CR, and drops trailing white space.
pub(crate) struct Lines<R> {
    source: R,
    line: Vec<u8>,
    after_carriage_return: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(source: R) -> Self {
        Self { source, line: Vec::new(), after_carriage_return: false }
    }

    pub fn next_line(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        while self.line.len() < MAX_LINE_LENGTH {
            let buffer = self.source.fill_buf()?;
            if buffer.is_empty() {
                return Ok((!self.line.is_empty()).then(|| self.line.trim_ascii_end()));
            }
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.source.consume(1);
                continue;
            }
            let length = memchr::memchr2(b'\n', b'\r', buffer).unwrap_or(buffer.len());
            self.line.extend_from_slice(&buffer[..length]);
            let end = buffer.get(length).copied();
            self.source.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                self.after_carriage_return = end == Some(b'\r');
                return Ok(Some(self.line.trim_ascii_end()));
            }
        }
        Err(io::Error::other("it has a line of more than 16 MiB"))
    }
}

/// Calls `parse` on each line that is neither blank nor a `#` comment, and gives its complaint a line number.
pub(crate) fn for_each_line(
    source: impl BufRead,
    mut parse: impl FnMut(&mut Fields) -> Result<(), String>,
) -> Result<(), ReadError> {
    let mut lines = Lines::new(source);
    let mut number = 0;
    while let Some(line) = lines.next_line()? {
        number += 1;
        let line = line.trim_ascii_start();
        if !line.is_empty() && line[0] != b'#' {
            let mut fields = Fields(line);
            let parsed = parse(&mut fields).and_then(|()| fields.end());
            parsed.map_err(|problem| ReadError::Line { number, problem })?;
        }
    }
    Ok(())
}

/// What is left of a line. Each method takes what the field stands for, to complain with.
pub(crate) struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    /// A backslash keeps the next byte in the field, even a space. It is not removed.
    pub fn word(&mut self, what: &str) -> Result<&'a [u8], String> {
        let mut length = 0;
        loop {
            let rest = self.0.get(length..).unwrap_or_default();
            length += memchr::memchr3(b' ', b'\t', b'\\', rest).unwrap_or(rest.len());
            if self.0.get(length) != Some(&b'\\') {
                break;
            }
            length += 2;
        }
        let (word, rest) = self.0.split_at(length.min(self.0.len()));
        self.0 = rest.trim_ascii_start();
        if word.is_empty() { Err(format!("it ends where {what} should be")) } else { Ok(word) }
    }

    pub fn parsed<T>(&mut self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, String> {
        let word = self.word(what)?;
        str::from_utf8(word).ok().and_then(parse).ok_or_else(|| unexpected(what, word))
    }

    pub fn count(&mut self, what: &str) -> Result<u64, String> {
        self.parsed(what, |word| word.parse().ok())
    }

    pub fn skip_rest(&mut self) {
        self.0 = &[];
    }

    fn end(&self) -> Result<(), String> {
        if self.0.is_empty() { Ok(()) } else { Err(unexpected("the end of the line", self.0)) }
    }
}

pub(crate) fn hex(word: &str) -> Option<u64> {
    u64::from_str_radix(word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word), 16).ok()
}

pub(crate) fn unexpected(what: &str, found: &[u8]) -> String {
    format!("expected {what}, found {:?}", String::from_utf8_lossy(&found[..found.len().min(MAX_QUOTED_LENGTH)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_end_may_straddle_two_reads() {
        for capacity in 1..8 {
            let mut lines = Lines::new(io::BufReader::with_capacity(capacity, &b"a \r\nb\rc\n\nd"[..]));
            let all: Vec<_> = std::iter::from_fn(|| lines.next_line().unwrap().map(<[u8]>::to_vec)).collect();
            assert_eq!(all.join(&b'|'), b"a|b|c||d");
        }
    }

    #[test]
    fn a_backslash_keeps_a_space_in_its_field() {
        let mut fields = Fields(br"a\ b  c\");
        assert_eq!(fields.word("a name").unwrap(), br"a\ b");
        assert_eq!(fields.word("a name").unwrap(), br"c\");
        assert_eq!(fields.word("a count").unwrap_err(), "it ends where a count should be");
    }

    #[test]
    fn a_line_number_counts_comments_and_blank_lines() {
        let result = for_each_line(&b"# one\n\n3\n4 extra\n"[..], |fields| fields.count("a count").map(drop));
        assert!(matches!(result, Err(ReadError::Line { number: 4, .. })));
    }
}
