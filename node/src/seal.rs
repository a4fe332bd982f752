//! Encrypts the secrets that must be recoverable, so that neither a data directory nor a backup gives them away.

use keelq_api::{Code, Problem};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::Options;

pub struct Seal(LessSafeKey);

impl Seal {
    pub fn of(options: &Options) -> Result<Self, Problem> {
        let missing = || Code::InvalidArgument.because("access keys need --seal-secret-file, the same on every node");
        let key = blake3::derive_key(
            "keelq seal secret, version 1",
            options.seal_secret.as_ref().ok_or_else(missing)?.as_bytes(),
        );
        Ok(Seal(LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("its keys have 32 bytes"))))
    }

    /// A random nonce, and the secret, bound to its id.
    pub fn close(&self, id: &str, secret: &str) -> Vec<u8> {
        let (nonce, mut sealed) = (rand::random::<[u8; NONCE_LEN]>(), secret.as_bytes().to_vec());
        let result = self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(id), &mut sealed);
        result.expect("a secret is short");
        [&nonce[..], &sealed].concat()
    }

    pub fn open(&self, id: &str, mut sealed: Vec<u8>) -> Result<String, Problem> {
        let secret = sealed.split_first_chunk_mut().and_then(|(nonce, rest)| {
            String::from_utf8(
                self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(id), rest).ok()?.to_vec(),
            )
            .ok()
        });
        secret.ok_or_else(|| {
            Code::Unauthenticated
                .because("this access key was stored under another --seal-secret-file than the leader's")
        })
    }
}
