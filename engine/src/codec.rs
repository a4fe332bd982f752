//! How rows, commands and peer frames become bytes: a version byte, then bincode.
//!
//! bincode has no schema evolution. A stored enum may gain variants at its end; any other change to a
//! stored type needs a new version byte.

use bincode::Options;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Fault;

const VERSION: u8 = 1;
const TOTAL: &str = "stored types have only lists of known length";

/// Encodes a value.
pub fn encode<T: Serialize>(value: &T) -> Bytes {
    encode_with_tail(value, &[])
}

/// Encodes a value, followed by bytes that can later be read without a copy.
pub fn encode_with_tail<T: Serialize>(value: &T, tail: &[u8]) -> Bytes {
    let mut bytes = Vec::with_capacity(1 + size(value) + tail.len());
    bytes.push(VERSION);
    bincode::options().serialize_into(&mut bytes, value).expect(TOTAL);
    bytes.extend_from_slice(tail);
    bytes.into()
}

fn size<T: Serialize>(value: &T) -> usize {
    bincode::options().serialized_size(value).expect(TOTAL) as usize
}

/// Decodes what [`encode`] made.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    bincode::options().deserialize(body(bytes)?).map_err(damaged::<T>)
}

/// Decodes what [`encode_with_tail`] made.
pub fn decode_with_tail<T: Serialize + DeserializeOwned>(bytes: &Bytes) -> Result<(T, Bytes), Fault> {
    let value = bincode::options().allow_trailing_bytes().deserialize(body(bytes)?).map_err(damaged::<T>)?;
    let tail = bytes.slice(bytes.len().min(1 + size(&value))..);
    Ok((value, tail))
}

fn body(bytes: &[u8]) -> Result<&[u8], Fault> {
    match bytes.split_first() {
        Some((&VERSION, body)) => Ok(body),
        other => Err(Fault::Damaged(format!("unknown encoding {:?}", other.map(|(version, _)| version)))),
    }
}

fn damaged<T>(error: bincode::Error) -> Fault {
    Fault::Damaged(format!("cannot decode {}: {error}", std::any::type_name::<T>()))
}
