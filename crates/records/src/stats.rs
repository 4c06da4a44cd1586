//! Figures about an output, in the encoding of LLVM's `.llvm_stats`: pairs of a key and a base64 value.

use base64::prelude::{BASE64_STANDARD, Engine};
use hotfold_base::{Malformed, Reader, Writer};

/// Keys are paths with dots between their parts. Values are any text, and a key may repeat.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats(pub Vec<(String, String)>);

impl Stats {
    pub const SECTION: &str = ".hotfold.stats";

    /// Starts the statistics of an output. New keys need no new version; a key that changes its meaning does.
    pub fn new() -> Self {
        Self(vec![("version".into(), "1".into())])
    }

    pub fn add(&mut self, key: impl Into<String>, value: impl ToString) {
        self.0.push((key.into(), value.to_string()));
    }

    pub fn get<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.0.iter().find(|pair| pair.0 == key)?.1.parse().ok()
    }

    /// The pairs whose key starts with `prefix`, without it.
    pub fn under(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (key, value) in &self.0 {
            out.blob(key.as_bytes());
            out.blob(BASE64_STANDARD.encode(value).as_bytes());
        }
        out
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let (mut reader, mut stats) = (Reader::new(bytes), Self::default());
        while !reader.is_empty() {
            let key = reader.text()?;
            let value =
                BASE64_STANDARD.decode(reader.blob()?).map_err(|_| Malformed("a statistic is not in base64"))?;
            stats.add(key, String::from_utf8_lossy(&value));
        }
        Ok(stats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_base64_text() {
        let stats = Stats(vec![("n".into(), "200".into())]);
        assert_eq!(stats.encode(), b"\x01n\x04MjAw");
        assert_eq!(Stats::parse(&stats.encode()), Ok(stats));
    }
}
