//! Tells a database's URL from a directory's path, and keeps its password out of messages.

use std::path::{Path, PathBuf};

/// The parts of `scheme://user:password@hosts/database?query`, still percent-encoded.
#[cfg_attr(not(feature = "postgres"), expect(dead_code))]
pub(super) struct Url<'a> {
    pub user: &'a str,
    pub password: &'a str,
    /// Each host, and its port or an empty string.
    pub hosts: Vec<(&'a str, &'a str)>,
    pub database: &'a str,
    pub parameters: Vec<(&'a str, &'a str)>,
    /// The whole URL without its password.
    pub redacted: String,
}

/// Whether `location` names a database, and not a directory. Any URL counts, as do a mistyped one
/// and libpq's `host=… dbname=…`, so that opening those fails and creates no directory.
pub fn is_database_url(location: impl AsRef<Path>) -> bool {
    let location = location.as_ref().to_string_lossy().to_ascii_lowercase();
    let has_scheme = location.split_once(":/").is_some_and(|(scheme, rest)| {
        // A scheme of one letter is a drive on Windows.
        (scheme.contains("postgres") || scheme.len() > 1 && rest.starts_with('/'))
            && !scheme.contains(std::path::is_separator)
    });
    has_scheme || is_keyword_string(&location)
}

/// Whether `location` begins as a connection string in libpq's `keyword=value` form.
fn is_keyword_string(location: &str) -> bool {
    const KEYWORDS: [&str; 7] =
        ["host", "hostaddr", "port", "dbname", "user", "password", "sslmode"];
    location.split_once('=').is_some_and(|(keyword, value)| {
        KEYWORDS.contains(&keyword.trim()) && (value.contains('=') || keyword.trim() == "dbname")
    })
}

/// Returns a log's location as it may be shown: a URL without its password, or a path as it is.
///
/// ```
/// let shown = keelog::redact_location("postgres://agent:secret@db/app?schema=logs");
/// assert_eq!(shown.to_str(), Some("postgres://agent@db/app?schema=logs"));
/// ```
pub fn redact_location(location: impl AsRef<Path>) -> PathBuf {
    match location.as_ref() {
        url if is_database_url(url) => {
            Url::parse(url).map_or_else(|_| "postgres://…".into(), |url| url.redacted.into())
        }
        path => path.into(),
    }
}

impl<'a> Url<'a> {
    /// The error quotes nothing, since any part of a malformed URL may be its password.
    pub(super) fn parse(location: &'a Path) -> Result<Self, &'static str> {
        let (scheme, rest) = (location.to_str().and_then(|it| it.split_once("://")))
            .filter(|(scheme, _)| matches!(*scheme, "postgres" | "postgresql"))
            .ok_or("it must begin with postgres:// or postgresql://")?;
        // A password may contain `@`, `/` and `?`, and so may a parameter's value.
        let first_value = rest.match_indices('?').find_map(|(start, _)| {
            // In `user:a?b=c@host`, the `?` is in the password, since `a` is not a port.
            let prefix = &rest[..start];
            let is_query = prefix.contains(['@', '/'])
                || prefix.split(',').all(|host| parse_host(host).is_ok());
            is_query.then_some(start + rest[start..].find('=')?)
        });
        let (credentials, rest) = match rest[..first_value.unwrap_or(rest.len())].rfind('@') {
            Some(index) => (&rest[..index], &rest[index + 1..]),
            None => ("", rest),
        };
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, database) = address.split_once('/').unwrap_or((address, ""));
        let hosts = hosts.split(',').map(parse_host).collect::<Result<_, _>>()?;
        let parameters = query.split('&').filter(|it| !it.is_empty()).map(|it| it.split_once('='));
        let parameters: Vec<_> =
            parameters.collect::<Option<_>>().ok_or("each parameter must be name=value")?;

        let mut redacted =
            format!("{scheme}://{user}{}{address}", if user.is_empty() { "" } else { "@" });
        let is_secret =
            |name: &str| name.to_ascii_lowercase().contains("pass") || name.contains('%');
        let shown = parameters.iter().filter(|(name, _)| *name == "passfile" || !is_secret(name));
        for (index, (name, value)) in shown.enumerate() {
            redacted += &format!("{}{name}={value}", if index == 0 { '?' } else { '&' });
        }
        Ok(Url { user, password, hosts, database, parameters, redacted })
    }
}

fn parse_host(text: &str) -> Result<(&str, &str), &'static str> {
    let (host, port) = match text.strip_prefix('[').and_then(|it| it.split_once(']')) {
        Some((host, port)) => (host, port.strip_prefix(':').unwrap_or(port)),
        None => text.split_once(':').unwrap_or((text, "")),
    };
    let is_valid = port.is_empty() || port.parse::<u16>().is_ok();
    is_valid.then_some((host, port)).ok_or("its port must be a number from 1 to 65535")
}
