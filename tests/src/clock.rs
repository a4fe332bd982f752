//! A wall clock of a node's own, by libfaketime. Its monotonic clock is left alone, as a real jump leaves it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The file that says how wrong the clock is.
pub struct Clock {
    library: PathBuf,
    offset: PathBuf,
}

impl Clock {
    /// A clock that is right.
    pub fn create(offset: &Path) -> Result<Self> {
        let dirs = [format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
        let mut libraries = dirs.iter().map(|dir| Path::new(dir).join("faketime/libfaketimeMT.so.1"));
        let library = libraries.find(|path| path.exists()).context("libfaketime is not installed")?;
        let clock = Clock { library, offset: offset.to_owned() };
        clock.set(0).map(|()| clock)
    }

    /// Puts it this many seconds ahead of the true time. The node sees that within two seconds.
    pub fn set(&self, seconds: i64) -> Result<()> {
        let draft = self.offset.with_extension("new");
        fs::write(&draft, format!("{seconds:+}\n"))?;
        Ok(fs::rename(draft, &self.offset)?)
    }

    /// What a process needs in its environment to go by this clock.
    pub fn env(&self) -> [(&str, &std::ffi::OsStr); 5] {
        [
            ("LD_PRELOAD", self.library.as_ref()),
            ("FAKETIME_TIMESTAMP_FILE", self.offset.as_ref()),
            ("FAKETIME_CACHE_DURATION", "1".as_ref()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".as_ref()),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0".as_ref()),
        ]
    }
}
