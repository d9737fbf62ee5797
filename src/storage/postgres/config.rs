//! The settings of a connection, from the URL and then the `PG*` variables, as libpq reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::tls::{TlsFiles, build_tls};
use crate::error::{StorageError, StorageResult as Result};
use crate::storage::location::Url;

/// Those from `PGSERVICE` on are not supported, and are refused so that none is silently ignored.
const VARIABLES: [(&str, &str); 24] = [
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGDATABASE", "dbname"),
    ("PGUSER", "user"),
    ("PGPASSWORD", "password"),
    ("PGPASSFILE", "passfile"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGLOADBALANCEHOSTS", "load_balance_hosts"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSERVICE", "service"),
    ("PGSSLCRL", "sslcrl"),
    ("PGSSLCRLDIR", "sslcrldir"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGREQUIREPEER", "requirepeer"),
];

/// Keepalives are frequent, so that a commit notices a network partition within seconds.
const DEFAULTS: [(&str, &str); 7] = [
    ("application_name", "keelog"),
    ("connect_timeout", "5"),
    ("keepalives_idle", "5"),
    ("keepalives_interval", "1"),
    ("keepalives_retries", "5"),
    ("lease_timeout", "15"),
    ("schema", "keelog"),
];
const DEFAULT_HOST: &str = if cfg!(target_os = "linux") {
    "/var/run/postgresql"
} else if cfg!(unix) {
    "/tmp"
} else {
    "localhost"
};

pub(super) struct Config {
    /// The URL without its password.
    pub location: PathBuf,
    pub schema: String,
    pub lease_timeout: Duration,
    /// `failover=synchronous`: a new timeline has lost no commit.
    pub trusts_timeline: bool,
    pub connection: tokio_postgres::Config,
    /// The mode to try if the server rejects that of `connection`.
    pub fallback_ssl_mode: Option<SslMode>,
    pub tls: MakeRustlsConnect,
}

#[derive(Default)]
struct Settings(BTreeMap<String, String>);

fn build_url_error(why: impl Into<String>) -> StorageError {
    StorageError::InvalidUrl(why.into())
}

impl Config {
    pub(super) fn parse(location: &Path) -> Result<Self> {
        let url = Url::parse(location).map_err(build_url_error)?;
        let mut settings = Settings::read(&url)?;
        let schema = settings.take("schema").filter(|it| is_identifier(it)).ok_or_else(|| {
            build_url_error("schema must be 1 to 63 lower-case letters, digits and underscores")
        })?;
        let lease_timeout = (settings.take("lease_timeout").and_then(|it| it.parse().ok()))
            .filter(|seconds| (1.0..=86_400.0).contains(seconds))
            .ok_or_else(|| build_url_error("lease_timeout must be from 1 to 86400 seconds"))?;
        let trusts_timeline = match settings.take("failover").as_deref() {
            None | Some("asynchronous") => false,
            Some("synchronous") => true,
            _ => return Err(build_url_error("failover must be synchronous or asynchronous")),
        };
        let (ssl_mode, fallback_ssl_mode, tls) = settings.take_tls()?;
        let mut connection = settings.into_connection()?;
        connection.ssl_mode(ssl_mode);
        let (location, lease_timeout) =
            (url.redacted.into(), Duration::from_secs_f64(lease_timeout));
        Ok(Config {
            location,
            schema,
            lease_timeout,
            trusts_timeline,
            connection,
            fallback_ssl_mode,
            tls,
        })
    }
}

fn is_identifier(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}

impl Settings {
    fn read(url: &Url<'_>) -> Result<Self> {
        let mut settings = Settings::default();
        DEFAULTS.iter().for_each(|(name, value)| settings.set(name, value));
        for (variable, name) in VARIABLES {
            settings.set(name, &std::env::var(variable).unwrap_or_default());
        }
        let (hosts, ports): (Vec<_>, Vec<_>) = url.hosts.iter().copied().unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let parts = [("user", url.user), ("password", url.password), ("dbname", url.database)];
        let parts = parts.into_iter().chain([("host", &*hosts), ("port", &*ports)]);
        for (name, value) in parts.chain(url.parameters.iter().copied()) {
            let value = percent_decode_str(value).decode_utf8();
            settings
                .set(name, &value.map_err(|_| build_url_error("a percent escape is not UTF-8"))?);
        }
        let default_host = settings.get("hostaddr").unwrap_or(DEFAULT_HOST).to_owned();
        settings.set_default("host", &default_host);
        settings.set_default("user", &whoami::username().unwrap_or_default());
        Ok(settings)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    fn set(&mut self, name: &str, value: &str) {
        if !value.is_empty() {
            self.0.insert(name.into(), value.into());
        }
    }

    fn set_default(&mut self, name: &str, value: &str) {
        if self.get(name).is_none() {
            self.set(name, value);
        }
    }

    /// Returns the path in the setting `name`, or else `default` in the home directory if it exists.
    fn take_path(&mut self, name: &str, default: &str) -> Option<PathBuf> {
        let get_default = || Some(std::env::home_dir()?.join(default)).filter(|it| it.exists());
        self.take(name).map(PathBuf::from).or_else(get_default)
    }

    fn take_tls(&mut self) -> Result<(SslMode, Option<SslMode>, MakeRustlsConnect)> {
        let files = TlsFiles {
            roots: self.take_path("sslrootcert", ".postgresql/root.crt"),
            certificate: self.take_path("sslcert", ".postgresql/postgresql.crt"),
            key: self.take_path("sslkey", ".postgresql/postgresql.key"),
        };
        let default = if files.has_system_roots() { "verify-full" } else { "prefer" };
        let mode = self.take("sslmode").unwrap_or(default.into());
        let is_socket = self.get("hostaddr").is_none()
            && self.get("host").unwrap_or_default().split(',').all(|host| host.starts_with('/'));
        let (first, fallback) = match &*mode {
            "disable" => (SslMode::Disable, None),
            "allow" => (SslMode::Disable, Some(SslMode::Require)),
            "prefer" => (SslMode::Prefer, Some(SslMode::Disable)),
            "require" | "verify-ca" | "verify-full" => (SslMode::Require, None),
            _ => {
                let modes = "disable, allow, prefer, require, verify-ca or verify-full";
                return Err(build_url_error(format!("sslmode must be {modes}")));
            }
        };
        if is_socket || mode == "disable" {
            return Ok((SslMode::Disable, None, build_tls("disable", &TlsFiles::default())?));
        }
        Ok((first, fallback, build_tls(&mode, &files)?))
    }

    fn into_connection(mut self) -> Result<tokio_postgres::Config> {
        self.0.retain(|name, value| name != "gssencmode" || value == "require");
        if let Some(count) = self.take("keepalives_count") {
            self.set("keepalives_retries", &count);
        }
        // libpq counts this in milliseconds, and tokio-postgres would in seconds.
        let milliseconds = self.take("tcp_user_timeout").map_or(Ok(10_000), |it| it.parse());
        let milliseconds =
            milliseconds.map_err(|_| build_url_error("tcp_user_timeout must be milliseconds"))?;
        let has_several_hosts = self.get("host").is_some_and(|hosts| hosts.contains(','));
        if self.get("target_session_attrs").map_or(has_several_hosts, |it| it == "primary") {
            self.set("target_session_attrs", "read-write");
        }
        let password_file = self.take_path("passfile", ".pgpass");
        if let Some(password) = password_file.and_then(|path| self.find_password(&path)) {
            self.set_default("password", &password);
        }
        let pairs = self.0.iter().map(|(name, value)| {
            format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"))
        });
        let mut config: tokio_postgres::Config =
            String::from_iter(pairs).parse().map_err(|error| {
                let cause = std::error::Error::source(&error);
                build_url_error(cause.map_or_else(String::new, ToString::to_string))
            })?;
        config.tcp_user_timeout(Duration::from_millis(milliseconds));
        Ok(config)
    }

    /// Reads `host:port:database:user:password` lines. A file that others can read is ignored.
    fn find_password(&self, path: &Path) -> Option<String> {
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&path.metadata().ok()?) & 0o077 != 0 {
            return None;
        }
        let get_first = |name| self.get(name)?.split(',').next().filter(|it| !it.is_empty());
        let (host, user) = (get_first("host")?, self.get("user")?);
        let host = if host == DEFAULT_HOST { "localhost" } else { host };
        let expected =
            [host, get_first("port").unwrap_or("5432"), self.get("dbname").unwrap_or(user), user];
        std::fs::read_to_string(path).ok()?.lines().map(split_fields).find_map(|fields| {
            let is_match =
                fields.iter().zip(expected).all(|(field, it)| field == "*" || field == it);
            fields.into_iter().nth(4).filter(|_| is_match)
        })
    }
}

/// Splits at each `:` that has no backslash before it.
fn split_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}
