//! The compressed names: a length, and then bytes that each stand for a piece of text. The text opens with a letter
//! for the symbol's type.

use hotfold_base::{Addr, Reader, Span, Writer};
use hotfold_elf::Image;

const TOKENS: u64 = 256;

/// The piece of text for each byte.
pub(super) struct Tokens<'a> {
    texts: Vec<&'a [u8]>,
    /// Of the table, and of its index.
    pub sizes: [usize; 2],
}

impl<'a> Tokens<'a> {
    /// `index` holds the offset of each token in `table`.
    pub fn read(image: &Image<'a>, table: Addr, index: Addr) -> Option<Self> {
        let (index, mut end) = (image.read(Span::sized(index, 2 * TOKENS))?, 0);
        let texts = index.as_chunks().0.iter().map(|&offset| {
            let offset = u16::from_le_bytes(offset);
            let text = Reader::new(image.bytes_from(table + offset.into())).c_string().ok()?;
            end = end.max(usize::from(offset) + text.len() + 1);
            Some(text)
        });
        Some(Self { texts: texts.collect::<Option<_>>()?, sizes: [end, index.len()] })
    }

    /// Takes one name, and returns its encoding and its text without the letter.
    pub fn decode(&self, reader: &mut Reader<'a>) -> Option<(&'a [u8], Vec<u8>)> {
        let start = reader.rest();
        let text = reader.blob().ok()?.iter().flat_map(|&token| self.texts[usize::from(token)]);
        Some((&start[..start.len() - reader.rest().len()], text.skip(1).copied().collect()))
    }

    /// None if a character is in no token.
    pub fn encode(&self, letter: u8, name: &[u8]) -> Option<Vec<u8>> {
        let (text, mut tokens, mut encoded) = ([&[letter], name].concat(), Vec::new(), Vec::new());
        let mut rest = &text[..];
        while let Some(first) = rest.first() {
            let fitting = self
                .texts
                .iter()
                .zip(0..=u8::MAX)
                .filter(|(text, _)| text.first() == Some(first) && rest.starts_with(text));
            let (text, token) = fitting.max_by_key(|(text, _)| text.len())?;
            tokens.push(token);
            rest = &rest[text.len()..];
        }
        encoded.blob(&tokens);
        Some(encoded)
    }
}
