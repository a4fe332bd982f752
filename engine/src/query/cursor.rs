//! Cursors: a position, encoded so that it can travel in a URL and work on any node.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use keelq_api::Problem;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fields::invalid;
use crate::codec;

const LONGEST: usize = 2_048;

/// `kind` keeps the cursor of one listing from being read as another's.
pub fn write<T: Serialize>(kind: char, position: &T) -> String {
    format!("{kind}{}", BASE64_URL_SAFE_NO_PAD.encode(codec::encode(position)))
}

/// With no cursor, the position is the start.
pub fn read<T: DeserializeOwned + Default>(kind: char, cursor: Option<&str>) -> Result<T, Problem> {
    let Some(cursor) = cursor else { return Ok(T::default()) };
    let text = cursor.strip_prefix(kind).filter(|text| text.len() <= LONGEST);
    let position = text.and_then(|text| codec::decode(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok());
    position.ok_or_else(|| invalid("cursor", "this call did not give that cursor; pass one back as it came"))
}
