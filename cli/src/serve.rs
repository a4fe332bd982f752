//! `keelq serve`.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use keelq_client::api::Consumer;
use keelq_node::{CancellationToken, Options};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::Exit;

#[derive(clap::Args)]
#[command(after_help = "\
Example, for the first of three nodes:
  keelq serve --name n1 --data-dir /var/lib/keelq --listen 127.0.0.1:7420 --peer-listen 127.0.0.1:7520 \\
      --peers 127.0.0.1:7520,127.0.0.1:7521,127.0.0.1:7522")]
pub struct Args {
    /// Unique in the cluster; a blank node with a member's name replaces that member
    #[arg(long, env = "KEELQ_NAME", default_value = "n1")]
    name: Consumer,
    /// Where the node keeps all that it has
    #[arg(long, env = "KEELQ_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The address for clients
    #[arg(long, env = "KEELQ_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7420", value_parser = resolve)]
    listen: SocketAddr,
    /// The address for other nodes
    #[arg(long, env = "KEELQ_PEER_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7520", value_parser = resolve)]
    peer_listen: SocketAddr,
    /// The peer addresses of the nodes, this one's too, separated by commas [default: a cluster of one]
    #[arg(long, env = "KEELQ_PEERS", value_name = "ADDRS", value_delimiter = ',', value_parser = host_and_port)]
    peers: Vec<String>,
    /// The URL at which clients reach this node [default: from --listen]
    #[arg(long, env = "KEELQ_ADVERTISE", value_name = "URL", value_parser = url)]
    advertise: Option<String>,
    /// The address at which other nodes reach this one [default: --peer-listen]
    #[arg(long, env = "KEELQ_PEER_ADVERTISE", value_name = "ADDR", value_parser = host_and_port)]
    peer_advertise: Option<String>,
    /// Listen beyond loopback, although anyone who can connect may do anything
    #[arg(long, env = "KEELQ_INSECURE")]
    insecure: bool,
    /// Flush the state, and purge older log, after this much log
    #[arg(long, env = "KEELQ_SNAPSHOT_BYTES", value_name = "BYTES", default_value_t = 64 << 20)]
    #[arg(value_parser = clap::value_parser!(u64).range(4_096..))]
    snapshot_bytes: u64,
}

pub fn run(args: Args) -> Result<()> {
    let options = args.into_options()?;
    let filter = EnvFilter::try_from_env("KEELQ_LOG").unwrap_or_else(|_| "info,openraft=off".into());
    let is_terminal = std::io::stderr().is_terminal();
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_ansi(is_terminal);
    logger.with_target(false).log_internal_errors(false).init();
    // Each blocked dequeuer is a connection, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current: limit.maximum, ..limit }).ok();
    let (shutdown, signals) =
        (CancellationToken::new(), tokio::runtime::Builder::new_current_thread().enable_io().build()?);
    let (asked, trigger) = (signals.block_on(async { termination() })?, shutdown.clone());
    std::thread::spawn(move || {
        signals.block_on(asked);
        trigger.cancel();
    });
    Ok(keelq_node::run(&options, &shutdown)?)
}

/// Catches SIGTERM and SIGINT from now on. The future ends at the first of them.
pub fn termination() -> Result<impl Future<Output = ()> + use<>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

impl Args {
    fn into_options(self) -> Result<Options, Exit> {
        let Args { name, data_dir, listen, peer_listen, peers, advertise, peer_advertise, insecure, snapshot_bytes } =
            self;
        for (address, flag, told) in
            [(listen, "advertise", &advertise), (peer_listen, "peer-advertise", &peer_advertise)]
        {
            if !address.ip().is_loopback() && !insecure {
                let risk = "and keelq has no authentication or TLS, so anyone who can connect may do anything";
                return Err(Exit::Usage(format!(
                    "{address} is not loopback, {risk}; on a trusted network, add --insecure"
                )));
            }
            if (address.ip().is_unspecified() || address.port() == 0) && told.is_none() {
                return Err(Exit::Usage(format!(
                    "others cannot connect to {address}; say where they can with --{flag}"
                )));
            }
        }
        let advertise = advertise.unwrap_or_else(|| format!("http://{listen}"));
        let peer_advertise = peer_advertise.unwrap_or_else(|| peer_listen.to_string());
        Ok(Options {
            name: name.to_string(),
            data_dir,
            listen,
            peer_listen,
            advertise,
            peer_advertise,
            peers,
            snapshot_bytes,
        })
    }
}

fn resolve(text: &str) -> Result<SocketAddr, String> {
    let addresses =
        std::net::ToSocketAddrs::to_socket_addrs(&host_and_port(text)?).map_err(|error| error.to_string())?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "it has no IP address".into())
}

fn host_and_port(text: &str) -> Result<String, String> {
    let is_host =
        |host: &str| !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:[]".contains(c));
    match text.trim().rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(text.trim().to_owned()),
        _ => Err("write it as HOST:PORT".into()),
    }
}

fn url(text: &str) -> Result<String, String> {
    let rest =
        text.strip_prefix("http://").filter(|rest| !rest.is_empty() && rest.chars().all(|c| c.is_ascii_graphic()));
    rest.map(|_| text.trim_end_matches('/').to_owned()).ok_or_else(|| "write it as http://HOST:PORT".into())
}
