//! `keyrelay login`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keyrelay::account::{AccountFile, AccountName, Credentials, QR_SERVICE, SignIn, Transfer, qr_client_id};
use keyrelay::settings::{duration, http_url};
use keyrelay::{files, text, trust};
use qrcode::QrCode;
use qrcode::render::unicode::Dense1x2;
use url::Url;

use super::account_args::AccountArgs;
use super::client_args::KeyArgs;
use super::process;

const MAX_PASSWORD_LEN: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// The account. With no other flag, you sign in to it in a browser
    #[arg(value_name = "HANDLE|DID", required_unless_present_any = ["qr", "from"], conflicts_with_all = ["qr", "from"])]
    name: Option<AccountName>,
    /// Ask for an app password, or read it from standard input
    #[arg(long, group = "way")]
    app_password: bool,
    /// Read an app password from this file
    #[arg(long, value_name = "FILE", group = "way")]
    password_file: Option<PathBuf>,
    /// Show a QR code, and sign in on the phone that scans it
    #[arg(long, group = "way")]
    qr: bool,
    /// Take over the OAuth login that a market client stored in this file; that copy stops working
    #[arg(long, value_name = "FILE", group = "way")]
    from: Option<PathBuf>,
    /// In a browser, also ask for this OAuth scope
    #[arg(long, conflicts_with = "way")]
    scope: Vec<String>,
    /// The port on 127.0.0.1 that the browser returns to [default: a free one]
    #[arg(long, conflicts_with = "way")]
    port: Option<u16>,
    /// The QR service
    #[arg(long, value_name = "URL", default_value = QR_SERVICE, value_parser = http_url)]
    qr_service: Url,
    /// The OAuth client that the login in --from was issued to [default: the QR service]
    #[arg(long, value_name = "URL", conflicts_with_all = ["name", "qr"])]
    client_id: Option<String>,
    /// How long to wait for the browser or the phone
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    timeout: Duration,
    /// The account's PDS, trusted as given [default: the one in its DID document]
    #[arg(long, value_name = "URL", value_parser = http_url)]
    pds: Option<Url>,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    account: AccountArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let path = args.account.path()?;
    let file = AccountFile::prepare(&path).await?;
    let read = &args.account.read;
    let sign_in = SignIn::new(read.directory.clone(), args.pds.clone(), &read.ca.roots()?)?;
    let credentials = match (&args.name, &args.from) {
        (Some(name), _) => by_name(&sign_in, name, &args).await?,
        (None, Some(source)) => {
            let client_id = args.client_id.unwrap_or_else(|| qr_client_id(&args.qr_service));
            sign_in.take_over(Transfer::read(source)?, client_id).await?
        }
        (None, None) => by_qr(&sign_in, &args).await?,
    };
    file.save(&credentials).await?;
    eprintln!("signed in; the login is in {}", path.display());
    for scope in credentials.scope().unwrap_or_default().split_whitespace() {
        eprintln!("granted {}", text::excerpt(scope));
    }
    process::print_line(credentials.did())
}

async fn by_name(sign_in: &SignIn, name: &AccountName, args: &Args) -> Result<Credentials> {
    let home = sign_in.locate(name).await?;
    eprintln!("signing in as {} at {}", home.did, home.pds);
    if args.app_password || args.password_file.is_some() {
        return Ok(sign_in.with_password(&home, &read_password(args.password_file.as_deref())?).await?);
    }
    let scopes = [trust::write::scopes(), args.scope.clone()].concat();
    let pending = sign_in.in_browser(home, &scopes, args.port.unwrap_or(0)).await?;
    eprintln!("open this in a browser on this machine: {}", pending.url());
    Ok(pending.finish(args.timeout).await?)
}

async fn by_qr(sign_in: &SignIn, args: &Args) -> Result<Credentials> {
    let pending = sign_in.by_qr(args.qr_service.clone(), args.key.load()?)?;
    let code = QrCode::new(pending.url()).map_err(|error| anyhow::anyhow!("cannot draw a QR code: {error}"))?;
    // Most terminals draw light on dark.
    eprintln!("{}", code.render().dark_color(Dense1x2::Light).light_color(Dense1x2::Dark).build());
    eprintln!("scan the code, or open: {}", pending.url());
    Ok(pending.finish(args.timeout).await?)
}

fn read_password(file: Option<&Path>) -> Result<String> {
    let password = match file {
        Some(path) => files::read_text(path)?.trim().to_owned(),
        None if std::io::stdin().is_terminal() => {
            rpassword::prompt_password("app password: ").context("cannot read the password")?
        }
        None => files::read_text_from(std::io::stdin(), MAX_PASSWORD_LEN)
            .context("cannot read standard input")?
            .trim()
            .to_owned(),
    };
    ensure!(!password.is_empty(), "the password is empty");
    Ok(password)
}
