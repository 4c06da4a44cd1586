//! Little-endian and LEB128 fields, read with bounds checks and written to a `Vec<u8>`.

/// Bytes that do not follow their format. The text completes the sentence "it is damaged: ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

const CUT_SHORT: Malformed = Malformed("a record is cut short");
const TOO_LARGE: Malformed = Malformed("a number is too large for its field");

/// A cursor over untrusted bytes.
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.position == self.bytes.len()
    }

    #[inline]
    pub fn take(&mut self, length: u64) -> Result<&'a [u8], Malformed> {
        let taken = usize::try_from(length).ok().and_then(|length| self.rest().get(..length)).ok_or(CUT_SHORT)?;
        self.position += taken.len();
        Ok(taken)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let array = *self.rest().first_chunk().ok_or(CUT_SHORT)?;
        self.position += N;
        Ok(array)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    /// Returns the value and how many bits it was written with.
    #[inline]
    fn leb(&mut self) -> Result<(u64, u32), Malformed> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((value, shift + 7));
            }
        }
        Err(TOO_LARGE)
    }

    #[inline]
    pub fn uleb(&mut self) -> Result<u64, Malformed> {
        Ok(self.leb()?.0)
    }

    #[inline]
    pub fn uleb32(&mut self) -> Result<u32, Malformed> {
        self.uleb()?.try_into().map_err(|_| TOO_LARGE)
    }

    #[inline]
    pub fn sleb(&mut self) -> Result<i64, Malformed> {
        let (value, bits) = self.leb()?;
        let unused = 64u32.saturating_sub(bits);
        Ok((value << unused) as i64 >> unused)
    }

    /// The length of a list whose items take a byte or more each, so that it is safe to allocate for.
    #[inline]
    pub fn count(&mut self) -> Result<usize, Malformed> {
        usize::try_from(self.uleb()?).ok().filter(|&count| count <= self.rest().len()).ok_or(CUT_SHORT)
    }

    /// A counted list, as [`Writer::list`] writes it.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
        // A count that is wrong must not cost memory.
        const MOST_RESERVED: usize = 1 << 12;
        let count = self.count()?;
        let mut items = Vec::with_capacity(count.min(MOST_RESERVED));
        (0..count).try_for_each(|_| item(self).map(|item| items.push(item)))?;
        Ok(items)
    }

    /// Bytes preceded by their length, as [`Writer::blob`] writes them.
    pub fn blob(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.uleb()?;
        self.take(length)
    }

    pub fn text(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.blob()?).map_err(|_| Malformed("a name is not UTF-8"))
    }

    /// Bytes up to a zero, which is consumed too.
    pub fn c_string(&mut self) -> Result<&'a [u8], Malformed> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.rest()).map_err(|_| CUT_SHORT)?.to_bytes();
        self.position += text.len() + 1;
        Ok(text)
    }
}

/// The counterpart of [`Reader`].
pub trait Writer {
    fn u16(&mut self, value: u16);
    fn u32(&mut self, value: u32);
    fn u64(&mut self, value: u64);
    fn uleb(&mut self, value: u64);
    fn sleb(&mut self, value: i64);
    fn blob(&mut self, bytes: &[u8]);
    fn list<T>(&mut self, items: &[T], item: impl FnMut(&mut Self, &T));
    /// Appends zeros up to a multiple of `alignment`.
    fn pad_to(&mut self, alignment: usize);
}

impl Writer for Vec<u8> {
    #[inline]
    fn u16(&mut self, value: u16) {
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn u32(&mut self, value: u32) {
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn u64(&mut self, value: u64) {
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn uleb(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn sleb(&mut self, mut value: i64) {
        while !(-0x40..0x40).contains(&value) {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8 & 0x7f);
    }

    fn blob(&mut self, bytes: &[u8]) {
        self.uleb(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    fn list<T>(&mut self, items: &[T], mut item: impl FnMut(&mut Self, &T)) {
        self.uleb(items.len() as u64);
        items.iter().for_each(|value| item(self, value));
    }

    fn pad_to(&mut self, alignment: usize) {
        self.resize(self.len().next_multiple_of(alignment.max(1)), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn numbers_of_every_width_round_trip() {
        let mut random = Random::new(1);
        for shift in (0..64).cycle().take(6400) {
            let (unsigned, signed) = (random.bits() >> shift, random.bits() as i64 >> shift);
            let mut bytes = Vec::new();
            bytes.uleb(unsigned);
            bytes.sleb(signed);
            let mut reader = Reader::new(&bytes);
            assert_eq!((reader.uleb(), reader.sleb()), (Ok(unsigned), Ok(signed)));
            assert!(reader.is_empty());
        }
    }

    #[test]
    fn a_count_beyond_the_input_is_refused() {
        assert_eq!(Reader::new(&[0xff, 0xff, 0x7f, 1]).list(Reader::u8), Err(CUT_SHORT));
    }
}
