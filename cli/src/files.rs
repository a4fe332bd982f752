//! The small files that flags name: settings, secrets and certificates.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const LIMIT_BYTES: u64 = 4 << 20;

/// A file's text, however it was saved.
pub fn text(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(LIMIT_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LIMIT_BYTES, "it is over {LIMIT_BYTES} bytes");
        crate::lines::decode(&bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// A secret, without the white space around it.
pub fn secret(path: &Path) -> Result<String> {
    let secret = text(path)?.trim().to_owned();
    ensure!(!secret.is_empty(), "{} is empty; put a long random secret in it", path.display());
    Ok(secret)
}

/// A secret that travels in a header.
pub fn token(path: &Path) -> Result<String> {
    let token = secret(path)?;
    let is_one_word = token.chars().all(|c| c.is_ascii_graphic());
    ensure!(is_one_word, "{} must have the token alone: one word of ASCII", path.display());
    Ok(token)
}
