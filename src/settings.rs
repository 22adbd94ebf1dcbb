//! Parsers for the values of settings.

use std::time::Duration;

use url::Url;

/// Far enough for any use, and near enough that adding it to a clock cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// The settings that an empty command line gives, so that each default is written once, on its flag.
pub(crate) fn defaults<T: clap::Args>() -> T {
    let matches =
        T::augment_args(clap::Command::new("keyrelay")).mut_args(|arg| arg.env(None)).get_matches_from(["keyrelay"]);
    T::from_arg_matches(&matches).expect("every setting has a default")
}

/// A duration such as `300ms` or `8s`, above zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    Some(duration_or_zero(text)?).filter(|value| !value.is_zero()).ok_or_else(|| "it must be above zero".into())
}

/// A duration such as `300ms`, `8s` or `0s`.
pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let value = humantime::parse_duration(text).map_err(|_| "write a duration with its unit, such as 300ms or 8s")?;
    if value > MAX_DURATION { Err("it must be at most a year".into()) } else { Ok(value) }
}

/// A size such as `512KiB` or `2MiB`, above zero.
pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64());
    let bytes = bytes.filter(|bytes| (1..=1 << 40).contains(bytes)).and_then(|bytes| usize::try_from(bytes).ok());
    bytes.ok_or_else(|| "write a size from 1B to 1TiB, such as 512KiB or 2MiB".into())
}

/// An `http` or `https` URL with no query.
pub fn http_url(text: &str) -> Result<Url, String> {
    match Url::parse(text) {
        Ok(url) if url.query().is_some() || url.fragment().is_some() => Err("leave out the query or fragment".into()),
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err("write a URL that starts with http:// or https://".into()),
    }
}

/// A host name, returned in lower case and without a final dot.
pub fn hostname(text: &str) -> Result<String, String> {
    let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
    if name.len() <= 253 && name.split('.').all(crate::identity::is_dns_label) {
        Ok(name)
    } else {
        Err("write a host name alone, with no scheme, port or path, such as relay.example.com".into())
    }
}
