//! Signing in and staying signed in, against stand-ins.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use futures_util::future::try_join_all;
use http::StatusCode;
use keyrelay::account::{Account, AccountError};
use keyrelay::exchange::respond;
use keyrelay::identity::StrongRef;
use keyrelay::tls::Roots;
use serde_json::{Value, json};
use testkit::http::Server;
use testkit::process::Process;

use crate::commands::{finished, keyrelay};
use crate::stand_in::{GRANTED, PASSWORD, StandIn};
use crate::support::*;

pub fn stored(account_file: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(account_file)?)?)
}

/// Makes a login's access token due for a refresh, and returns the login.
pub fn expire(account_file: &Path) -> Result<Value> {
    let mut login = stored(account_file)?;
    login["tokens"]["expiresAt"] = (keyrelay::identity::unix_time() as u64 + 10).into();
    fs::write(account_file, login.to_string())?;
    Ok(login)
}

async fn type_password(flags: &str, password: &str, code: i32) -> Result<Process> {
    let mut login = keyrelay(&format!("login {ACCOUNT} --app-password {flags}"))?;
    // It may have failed already.
    _ = writeln!(login.child.stdin.take().unwrap(), "{password}");
    assert_eq!(login.exit_code().await?, code, "{}", login.err());
    Ok(login)
}

pub async fn with_password() -> Result<StandIn> {
    let pds = StandIn::start().await?;
    type_password(&pds.flags(), PASSWORD, 0).await?;
    Ok(pds)
}

async fn take_over(pds: &StandIn, login: &Value, code: i32) -> Result<String> {
    let source = pds.path("source.json");
    fs::write(&source, login.to_string())?;
    let args = format!("login --from {} --qr-service {} {}", source.display(), pds.server.url(), pds.flags());
    Ok(finished(&args, code).await?.err())
}

async fn with_oauth() -> Result<StandIn> {
    let pds = StandIn::start().await?;
    take_over(&pds, &pds.transfer(), 0).await?;
    Ok(pds)
}

fn open(pds: &StandIn) -> Result<Account> {
    Ok(Account::open(&pds.account_file(), &Roots::default())?)
}

async fn write(account: Account) -> Result<StrongRef, AccountError> {
    account.put_record("com.example.note", "1", &json!({})).await
}

#[tokio::test]
async fn a_password_is_used_once_and_never_shown_or_kept() -> Result<()> {
    let pds = StandIn::start().await?;
    let refused = type_password(&pds.flags(), "a-wrong-one", 1).await?.err();
    assert!(refused.contains("401 Unauthorized: BadPassword") && !refused.contains("a-wrong-one"), "{refused}");
    assert!(type_password(&pds.flags(), "", 1).await?.err().contains("the password is empty"));

    let login = type_password(&format!("--pds {}", pds.server.url()), &format!("\r\n{PASSWORD} \r\n "), 0).await?;
    let file = login.path(".local/state/keyrelay/account.json");
    assert_eq!((login.out().trim(), fs::metadata(&file)?.permissions().mode() & 0o777), (ACCOUNT, 0o600));
    assert!(!fs::read_to_string(&file)?.contains(PASSWORD));
    write(Account::open(&file, &Roots::default())?).await?;
    Ok(())
}

#[tokio::test]
async fn a_password_goes_to_no_private_address_and_follows_no_redirect() -> Result<()> {
    let pds = StandIn::start().await?;
    let guarded = type_password(&pds.flags().replace(" --allow-private-addresses", ""), PASSWORD, 1).await?;
    assert!(guarded.err().contains("not public; to permit it"), "{}", guarded.err());

    let target: http::HeaderValue = format!("{}/xrpc/com.atproto.server.createSession", pds.server.url()).parse()?;
    let redirect = Server::start(move |_| {
        let mut response = respond(StatusCode::TEMPORARY_REDIRECT, "");
        response.headers_mut().insert("location", target.clone());
        std::future::ready(response)
    });
    let redirect = redirect.await?;
    assert!(type_password(&format!("--pds {}", redirect.url()), PASSWORD, 1).await?.err().contains("307"));
    assert_eq!(pds.state().generation, 0);
    Ok(())
}

#[tokio::test]
async fn a_file_that_is_no_login_is_left_alone() -> Result<()> {
    let pds = StandIn::start().await?;
    for (contents, fault) in [
        ("secret", "not JSON at line 1"),
        (r#"{"d":"secret"}"#, "missing field `version`"),
        (r#"{"version":2}"#, "format version 2"),
        (r#"{"version":1,"tokens":"secret"}"#, "not of the right kind"),
    ] {
        fs::write(pds.account_file(), contents)?;
        let error = type_password(&pds.flags(), PASSWORD, 1).await?.err();
        assert!(error.contains(fault) && !error.contains("secret"), "{error}");
        assert_eq!((fs::read_to_string(pds.account_file())?.as_str(), pds.state().generation), (contents, 0));
    }
    Ok(())
}

#[tokio::test]
async fn tokens_are_refreshed_ahead_of_time_or_once_when_refused() -> Result<()> {
    for pds in [with_password().await?, with_oauth().await?] {
        let counts = || {
            let state = pds.state();
            (state.generation, state.refusals)
        };
        write(open(&pds)?).await?;
        assert_eq!(counts(), (1, 0));
        expire(&pds.account_file())?;
        write(open(&pds)?).await?;
        assert_eq!(counts(), (2, 0));
        pds.state().has_access_expired = true;
        write(open(&pds)?).await?;
        assert_eq!(counts(), (3, 1));

        pds.state().generation = 9;
        let (account, error) = (open(&pds)?, write(open(&pds)?).await.unwrap_err());
        assert!(matches!(error, AccountError::Ended(_)), "{error}");
        assert!(!format!("{error} {error:?} {account:?}").contains("secret-"));
    }
    Ok(())
}

#[tokio::test]
async fn tasks_and_processes_share_one_refresh() -> Result<()> {
    let pds = with_oauth().await?;
    expire(&pds.account_file())?;
    pds.state().refresh_delay = ms(300);
    std::os::unix::fs::symlink(pds.account_file(), pds.path("link"))?;
    let accounts = [open(&pds)?, Account::open(&pds.path("link"), &Roots::default())?];
    let bind = |_| keyrelay(&format!("associate key {} {}", new_key().did_key(), pds.flags()));
    let processes: Result<Vec<_>> = (0..3).map(bind).collect();

    let tasks = accounts.iter().cycle().take(20).map(|account| tokio::spawn(write(account.clone())));
    try_join_all(tasks).await?.into_iter().try_for_each(|written| written.map(drop))?;
    for mut process in processes? {
        assert_eq!(process.exit_code().await?, 0, "{}", process.err());
    }
    assert_eq!(pds.state().generation, 2);
    Ok(())
}

#[tokio::test]
async fn a_refresh_is_saved_though_its_caller_gives_up() -> Result<()> {
    let pds = with_oauth().await?;
    expire(&pds.account_file())?;
    pds.state().refresh_delay = ms(300);
    let caller = Task::spawn(write(open(&pds)?));
    until("the refresh", async || pds.state().generation == 2).await?;
    drop(caller);
    until("the save", async || stored(&pds.account_file()).unwrap()["tokens"]["refresh"] == "secret-refresh-2").await
}

#[tokio::test]
async fn an_open_account_does_not_turn_into_another() -> Result<()> {
    let pds = with_password().await?;
    let mut login = expire(&pds.account_file())?;
    let account = open(&pds)?;
    login["did"] = "did:plc:other".into();
    fs::write(pds.account_file(), login.to_string())?;
    assert!(write(account).await.unwrap_err().to_string().contains("now holds the login of did:plc:other"));
    assert_eq!(stored(&pds.account_file())?, login);
    Ok(())
}

#[tokio::test]
async fn a_take_over_believes_only_a_sound_token_response() -> Result<()> {
    let pds = StandIn::start().await?;
    for (overrides, fault) in [
        (json!({"issuer": "http://127.0.0.1"}), "another issuer"),
        (json!({"sub": "did:plc:other"}), "but did:plc:other signed in"),
        (json!({"scope": "repo:*"}), "does not grant the atproto scope"),
        (json!({"token_type": "Bearer"}), "not bound to a DPoP key"),
        (json!({"refresh_token": null}), "no refresh token"),
        (json!({"expires_in": "secret-"}), "not of the right kind"),
        (json!({"access_token": "a".repeat(1 << 20)}), "length limit"),
    ] {
        pds.state().overrides = overrides;
        let error = take_over(&pds, &pds.transfer(), 1).await?;
        assert!(error.contains(fault) && !error.contains("secret-") && !pds.account_file().exists(), "{error}");
    }
    assert!(take_over(&pds, &json!({"userDid": ACCOUNT}), 1).await?.contains("missing field `refreshJwt`"));

    pds.state().overrides = json!({"expires_in": u64::MAX});
    let login = pds.transfer();
    assert!(take_over(&pds, &login, 0).await?.contains("granted repo:com.example.granted"));
    assert_eq!(stored(&pds.account_file())?["tokens"]["scope"], GRANTED);
    assert!(take_over(&pds, &login, 1).await?.contains("the login has ended"));
    Ok(())
}

/// Scans the code only after the first poll, which is told to wait.
async fn scan(pds: &StandIn) -> Result<Process> {
    let login = keyrelay(&format!("login --qr --qr-service {} {}", pds.server.url(), pds.flags()))?;
    let url = login.said("or open:").await?;
    assert!(url.starts_with(&format!("{}/#oauth=did%3Akey%3A", pds.server.url())) && login.err().contains('█'));
    until("a poll", async || pds.state().polls > 0).await?;
    pds.state().scanned = url.split_once("&n=").map(|(_, nonce)| nonce.to_owned());
    Ok(login)
}

#[tokio::test]
async fn a_qr_transfer_needs_a_scan_and_a_verified_account() -> Result<()> {
    let (good, unverified) = (StandIn::start().await?, StandIn::start().await?);
    unverified.state().overrides = json!({"verifiedDid": "did:plc:other"});
    let (mut accepted, mut refused) = (scan(&good).await?, scan(&unverified).await?);
    assert_eq!((accepted.exit_code().await?, refused.exit_code().await?), (0, 1), "{}", accepted.err());
    assert!(refused.err().contains("has not verified") && !unverified.account_file().exists());
    write(open(&good)?).await?;

    let unscanned = format!("login --qr --timeout 100ms --qr-service {} {}", good.server.url(), good.flags());
    assert!(finished(&unscanned, 1).await?.err().contains("nobody finished the sign-in"));
    Ok(())
}

#[tokio::test]
async fn the_browser_must_return_with_the_state_and_from_the_issuer() -> Result<()> {
    let pds = StandIn::start().await?;
    let issuer = pds.server.url();
    for (query, fault) in [
        ("code=c&iss=http://127.0.0.1".to_owned(), "did not return from"),
        (format!("error=access_denied&iss={issuer}"), "refused: access_denied"),
        (format!("code=spent&iss={issuer}"), "invalid_grant"),
    ] {
        let mut login = keyrelay(&format!("login {ACCOUNT} --scope rpc:*?aud=x {}", pds.flags()))?;
        assert!(login.said("on this machine:").await?.ends_with("&request_uri=urn%3Apushed"));
        let pushed = pds.state().pushed.clone();
        assert!(pushed["scope"].ends_with(" rpc:*?aud=x") && pushed["code_challenge_method"] == "S256");
        let address = pushed["redirect_uri"].split('/').nth(2).unwrap().parse()?;

        let _unused = testkit::http::connect(address).await?;
        for (state, status) in [("guessed", 400), (&pushed["state"], 200)] {
            let request = http::Request::get(format!("/callback?state={state}&{query}")).body("".into())?;
            assert_eq!(testkit::http::send(address, request).await?.status(), status);
        }
        assert_eq!(login.exit_code().await?, 1);
        assert!(login.err().contains(fault), "{}", login.err());
    }
    Ok(())
}
