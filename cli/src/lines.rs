//! Reads text as people save it: with or without a BOM, in UTF-8 or UTF-16, with any line ends.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use encoding_rs::{Decoder, DecoderResult, UTF_8, UTF_16BE, UTF_16LE};
use keelq_client::api::limits;
use tokio::io::{AsyncRead, AsyncReadExt};

const CHUNK_BYTES: usize = 256 << 10;
const NOT_TEXT: &str = "it is not UTF-8 or UTF-16 text; save the file as UTF-8";

/// The whole of a small file.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let mut text = String::new();
    if !feed(&mut decoder_for(bytes), bytes, true, &mut text) {
        bail!(NOT_TEXT);
    }
    Ok(text)
}

/// A BOM overrides this guess. Without one, UTF-16 shows by the zero half of its first character.
fn decoder_for(start: &[u8]) -> Decoder {
    match start {
        [0, 1..=255, ..] => UTF_16BE,
        [1..=255, 0, ..] => UTF_16LE,
        _ => UTF_8,
    }
    .new_decoder()
}

/// Appends what can be decoded, and says whether that was all.
fn feed(decoder: &mut Decoder, bytes: &[u8], is_last: bool, text: &mut String) -> bool {
    text.reserve(bytes.len() * 3 + 16);
    decoder.decode_to_string_without_replacement(bytes, text, is_last).0 == DecoderResult::InputEmpty
}

/// The lines of a stream that are not blank, with their numbers.
pub struct Lines<R> {
    source: R,
    decoder: Option<Decoder>,
    ready: VecDeque<(usize, String)>,
    /// The start of a line whose end has not been read.
    partial: String,
    number: usize,
    after_return: bool,
    end: Option<Result<(), &'static str>>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(source: R) -> Self {
        let (decoder, ready, partial, number, after_return, end) = Default::default();
        Lines { source, decoder, ready, partial, number, after_return, end }
    }

    /// Whether [`Lines::next`] can answer without waiting for the source.
    pub fn has_more_now(&self) -> bool {
        !self.ready.is_empty()
    }

    pub async fn next(&mut self) -> Result<Option<(usize, String)>> {
        while self.ready.is_empty() {
            match self.end {
                None => self.read().await?,
                Some(Ok(())) => break,
                Some(Err(why)) => bail!("line {}: {why}", self.number + 1),
            }
        }
        Ok(self.ready.pop_front())
    }

    async fn read(&mut self) -> Result<()> {
        let (mut bytes, mut text) = (Vec::with_capacity(CHUNK_BYTES), String::new());
        let is_last = self.source.read_buf(&mut bytes).await? == 0;
        let is_text = feed(self.decoder.get_or_insert_with(|| decoder_for(&bytes)), &bytes, is_last, &mut text);
        for piece in text.split_inclusive(['\n', '\r']) {
            let is_second_half = std::mem::replace(&mut self.after_return, piece.ends_with('\r')) && piece == "\n";
            self.partial.push_str(piece.trim_end_matches(['\n', '\r']));
            if piece.ends_with(['\n', '\r']) && !is_second_half {
                self.end_line();
            }
        }
        if !is_text {
            self.end = Some(Err(NOT_TEXT));
        } else if self.partial.len() > limits::PAYLOAD_BYTES {
            self.end = Some(Err("it is longer than any payload may be"));
        } else if is_last {
            self.end_line();
            self.end = Some(Ok(()));
        }
        Ok(())
    }

    fn end_line(&mut self) {
        self.number += 1;
        let line = std::mem::take(&mut self.partial);
        if !line.trim().is_empty() {
            self.ready.push_back((self.number, line));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn lines(source: impl AsyncRead + Unpin) -> Result<Vec<(usize, String)>> {
        let (mut lines, mut all) = (Lines::new(source), Vec::new());
        while let Some(line) = lines.next().await? {
            all.push(line);
        }
        Ok(all)
    }

    #[tokio::test]
    async fn files_as_people_save_them_read_like_clean_ones() {
        let expected = [(1, "a é".to_owned()), (3, " b".to_owned())];
        for text in ["a é\n\n b\n", "\u{feff}a é\r\n \r\n b", "a é\r\r b\r"] {
            let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), &little, &big] {
                for cut in 2..bytes.len() {
                    assert_eq!(lines(AsyncReadExt::chain(&bytes[..cut], &bytes[cut..])).await.unwrap(), expected);
                }
            }
        }
    }

    #[tokio::test]
    async fn another_encoding_is_refused_at_its_line() {
        assert!(lines(&b"fine\ncaf\xe9\n"[..]).await.unwrap_err().to_string().starts_with("line 2: it is not UTF-8"));
    }
}
