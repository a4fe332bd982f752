//! `keelq init`: an authority, certificates, secrets and config files for a list of hosts.
//!
//! It never replaces a file. Run again with more hosts, it adds theirs, under the same authority.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use keelq_client::api::Consumer;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use crate::dev::PEER_OFFSET;
use crate::output::{columns, note, write};
use crate::{Exit, files};

const VALID_YEARS: i32 = 10;
/// What stays with the administrator.
const ADMIN: &str = "admin";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  keelq init queue1.example.com queue2.example.com queue3.example.com")]
pub struct Args {
    /// The names or addresses by which clients and nodes reach the nodes; with :PORT, the peer port is 100 higher
    #[arg(required = true, value_name = "HOST", value_parser = host)]
    hosts: Vec<Host>,
    /// Where to write: a directory for each host, and one for the administrator
    #[arg(long, default_value = "keelq-config")]
    dir: PathBuf,
    /// Where each node is to keep its data
    #[arg(long, value_name = "DIR", default_value = "/var/lib/keelq")]
    data_dir: String,
}

#[derive(Clone)]
struct Host {
    /// Of the node, and of its directory.
    name: String,
    host: String,
    port: u16,
}

/// What all the nodes of a cluster share.
struct Shared {
    issuer: Issuer<'static, KeyPair>,
    authority: String,
    sys_token: String,
    peer_secret: String,
    seal_secret: String,
}

pub fn run(Args { hosts, dir, data_dir }: Args) -> Result<()> {
    for (index, Host { name, .. }) in hosts.iter().enumerate() {
        if name == ADMIN || hosts[..index].iter().any(|other| other.name == *name) {
            bail!(Exit::Usage(format!("the name {name} is taken; give each node a host or a port of its own")));
        }
    }
    let shared = Shared::keep_in(&dir.join(ADMIN))?;
    let client = format!("url = {}\ntoken_file = \"sys-token\"\ntls_ca = \"ca.pem\"\n", list(&hosts, Host::url));
    keep(&dir.join(ADMIN), "keelq.toml", || Ok(client))?;
    let mut rows = Vec::new();
    for host in &hosts {
        let own = dir.join(&host.name);
        shared.equip(&own, host)?;
        keep(&own, "keelq.toml", || Ok(host.config(&hosts, &data_dir)))?;
        rows.push([host.name.clone(), host.url(), own.display().to_string()]);
    }
    write(columns(["NODE", "URL", "FILES"], rows).as_bytes())?;
    note("Copy each node's files to /etc/keelq on its host, and run there: keelq serve --config /etc/keelq/keelq.toml");
    note(format_args!(
        "Then, from here: keelq cluster status --config {}",
        dir.join(ADMIN).join("keelq.toml").display()
    ));
    Ok(())
}

impl Shared {
    fn keep_in(dir: &Path) -> Result<Self> {
        let key = KeyPair::from_pem(&keep(dir, "ca-key.pem", || Ok(KeyPair::generate()?.serialize_pem()))?)?;
        let mut params = certificate("keelq authority", Vec::new())?;
        (params.is_ca, params.key_usages) =
            (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
        let random = || Ok(format!("{:032x}{:032x}\n", rand::random::<u128>(), rand::random::<u128>()));
        Ok(Shared {
            authority: keep(dir, "ca.pem", || Ok(params.self_signed(&key)?.pem()))?,
            sys_token: keep(dir, "sys-token", random)?,
            peer_secret: keep(dir, "peer-secret", random)?,
            seal_secret: keep(dir, "seal-secret", random)?,
            issuer: Issuer::new(params, key),
        })
    }

    fn equip(&self, dir: &Path, host: &Host) -> Result<()> {
        let key = KeyPair::from_pem(&keep(dir, "key.pem", || Ok(KeyPair::generate()?.serialize_pem()))?)?;
        let mut params = certificate(&host.name, vec![host.host.clone(), "localhost".into()])?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        keep(dir, "cert.pem", || Ok(params.signed_by(&key, &self.issuer)?.pem()))?;
        for (name, text) in [
            ("ca.pem", &self.authority),
            ("sys-token", &self.sys_token),
            ("peer-secret", &self.peer_secret),
            ("seal-secret", &self.seal_secret),
        ] {
            keep(dir, name, || Ok(text.clone()))?;
        }
        Ok(())
    }
}

fn certificate(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    const YEAR_SECONDS: u64 = 31_556_952;
    let (mut params, years) =
        (CertificateParams::new(hosts)?, SystemTime::UNIX_EPOCH.elapsed()?.as_secs() / YEAR_SECONDS);
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_after = rcgen::date_time_ymd(1970 + years as i32 + VALID_YEARS, 12, 31);
    Ok(params)
}

/// A file's text. It is made first if it is missing, for its owner's eyes only.
fn keep(dir: &Path, name: &str, make: impl FnOnce() -> Result<String>) -> Result<String> {
    let path = dir.join(name);
    if !path.exists() {
        let text = make()?;
        let file = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        let file = file.and_then(|()| File::options().write(true).create_new(true).mode(0o600).open(&path));
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    files::text(&path)
}

impl Host {
    fn address(&self, offset: u16) -> String {
        let Host { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{}", port + offset) } else { format!("{host}:{}", port + offset) }
    }

    fn url(&self) -> String {
        format!("https://{}", self.address(0))
    }

    fn config(&self, all: &[Host], data_dir: &str) -> String {
        let ip = match self.host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => ip,
            Ok(IpAddr::V6(_)) => IpAddr::from([0; 16]),
            _ => IpAddr::from([0; 4]),
        };
        let [listen, peer_listen] = [0, PEER_OFFSET].map(|offset| SocketAddr::new(ip, self.port + offset).to_string());
        let settings = [
            ("name", &*self.name),
            ("data_dir", data_dir),
            ("listen", &listen),
            ("peer_listen", &peer_listen),
            ("advertise", &self.url()),
            ("peer_advertise", &self.address(PEER_OFFSET)),
            ("sys_token_file", "sys-token"),
            ("peer_secret_file", "peer-secret"),
            ("seal_secret_file", "seal-secret"),
            ("tls_cert", "cert.pem"),
            ("tls_key", "key.pem"),
            ("tls_ca", "ca.pem"),
        ];
        let lines = String::from_iter(settings.map(|(key, value)| format!("{key} = {}\n", serde_json::json!(value))));
        format!("# Paths are relative to this file.\n{lines}peers = {}\n", list(all, |host| host.address(PEER_OFFSET)))
    }
}

/// A list of strings in JSON is one in TOML too.
fn list(hosts: &[Host], item: impl Fn(&Host) -> String) -> String {
    serde_json::Value::from_iter(hosts.iter().map(item)).to_string()
}

fn host(text: &str) -> Result<Host, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (host, port) = match text.rsplit_once(':').filter(|_| text.trim_matches(['[', ']']).parse::<IpAddr>().is_err())
    {
        Some((host, port)) => (host, port.parse().ok().filter(|port| (1..=u16::MAX - PEER_OFFSET).contains(port))),
        None => (&*text, Some(7420)),
    };
    let (host, port) = (host.trim_matches(['[', ']']).to_owned(), port.ok_or("write it as HOST or HOST:PORT")?);
    let name = text.replace(['[', ']'], "").replace(':', "-").trim_start_matches('-').to_owned();
    let is_valid = name.parse::<Consumer>().is_ok() && (host.parse::<IpAddr>().is_ok() || !host.contains(':'));
    if is_valid { Ok(Host { name, host, port }) } else { Err("it is not a host's name or address") }
}
