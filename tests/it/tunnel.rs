//! `expose --tcp` and `connect`.

use std::io::Write;
use std::process::Command;

use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use testkit::deployed::websocket;
use testkit::http::{Server, free_address};
use testkit::process::Process;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_websockets::Message;

use crate::commands::{KEYRELAY, SERVE, finished, keyrelay};
use crate::support::*;

async fn expose_tcp(relay: &str, target: std::net::SocketAddr, transport: &str) -> Result<(Process, String)> {
    let expose = keyrelay(&format!("expose --tcp {target} --transport {transport} --relay {relay}"))?;
    let did = expose.said("keyrelay connect").await?;
    Ok((expose, did))
}

#[tokio::test]
async fn each_side_can_finish_first() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (heard, mut hearing) = tokio::sync::mpsc::channel(1);
    let answers_last = Server::raw(async |mut socket| {
        let count = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
        socket.write_all(format!("{count}\n").as_bytes()).await
    });
    let answers_first = Server::raw(move |mut socket| {
        let heard = heard.clone();
        async move {
            socket.write_all(b"first\n").await?;
            socket.shutdown().await?;
            anyhow::Ok(heard.send(tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?).await?)
        }
    });
    let (answers_last, answers_first) = (answers_last.await?, answers_first.await?);
    for transport in ["h2", "json"] {
        for (target, expected) in [(&answers_last, "5\n"), (&answers_first, "first\n")] {
            let (_expose, did) = expose_tcp(&relay.url().to_string(), target.address, transport).await?;
            let mut connect = keyrelay(&format!("connect {did} --relay {}", relay.url()))?;
            if expected == "first\n" {
                connect.line(0).await?;
                // Longer than the pause that ends a terminal's input.
                tokio::time::sleep(ms(2500)).await;
            }
            connect.child.stdin.take().unwrap().write_all(b"hello")?;
            assert_eq!((connect.exit_code().await?, connect.out().as_str()), (0, expected), "{}", connect.err());
        }
        assert_eq!(soon(hearing.recv()).await?, Some(5));
    }
    Ok(())
}

#[tokio::test]
async fn a_deployed_tunnel_caller_reaches_our_host() -> Result<()> {
    let relay = TestRelay::start().await?;
    let target = Server::raw(async |mut socket| {
        let byte = socket.read_u8().await?;
        socket.write_u8(byte + 1).await
    });
    let target = target.await?;
    for transport in ["h2", "json"] {
        let (expose, _) = expose_tcp(&relay.url().to_string(), target.address, transport).await?;
        let name = expose.line(0).await?.replace("http://", "");
        let mut caller = websocket(relay.address, &name, "/xrpc/com.fedproxy.temp.xrpc.tunnel").await?;
        caller.send(Message::binary(vec![0xfe])).await?;
        let messages = soon(caller.map(|message| message.unwrap().as_payload().to_vec()).collect::<Vec<_>>()).await?;
        assert_eq!(messages, [vec![0xff], 1000u16.to_be_bytes().into()]);
    }
    Ok(())
}

#[tokio::test]
async fn connect_reaches_a_deployed_host() -> Result<()> {
    let relay = TestRelay::start().await?;
    let (key, mut host) = relay.deployed_host(&[]).await?;
    let mut connect = keyrelay(&format!("connect {} --relay {}", key.did_key(), relay.url()))?;
    connect.child.stdin.as_mut().unwrap().write_all(b"SSH")?;
    let id = host.next("subscribe").await?["subscriptionId"].take();
    assert_eq!(host.next("subscriptionData").await?["data"], "U1NI");
    host.send("subscriptionData", json!({"subscriptionId": id, "data": "b2s="})).await?;
    host.send("subscriptionClose", json!({"subscriptionId": id, "code": 1000})).await?;
    assert_eq!((connect.exit_code().await?, connect.out().as_str()), (0, "ok"));
    Ok(())
}

#[tokio::test]
async fn connect_says_why_there_is_no_tunnel() -> Result<()> {
    let relay = TestRelay::with(|it| it.timeouts.reconnect_grace = ms(0)).await?;
    let (_expose, did) = expose_tcp(&relay.url().to_string(), free_address()?, "h2").await?;
    for (did, cause) in [(did, "target is down"), (new_key().did_key().to_string(), "no host is connected")] {
        let message = finished(&format!("connect {did} --relay {}", relay.url()), 1).await?.err();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs OpenSSH's client and server"]
async fn openssh_logs_in_and_copies_200_mb() -> Result<()> {
    let (folder, address) = (tempfile::tempdir()?, free_address()?);
    let shell = |script: &str| -> Result<String> {
        let output = Command::new("timeout").args(["300", "sh", "-ec", script]).current_dir(&folder).output()?;
        anyhow::ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    };
    shell(
        "ssh-keygen -qt ed25519 -N '' -f host; ssh-keygen -qt ed25519 -N '' -f user; head -c 200000000 /dev/urandom >sent",
    )?;
    let here = folder.path().display();
    let config = format!(
        "ListenAddress {address}\nHostKey {here}/host\nAuthorizedKeysFile {here}/user.pub\nStrictModes no\nPidFile none\n\
         Subsystem sftp internal-sftp\n"
    );
    std::fs::write(folder.path().join("sshd_config"), config)?;
    let sshd = Process::start("/usr/sbin/sshd", ["-D", "-e", "-f", &format!("{here}/sshd_config")])?;
    sshd.said("Server listening on").await?;
    let serve = keyrelay(SERVE)?;
    let relay = serve.said("--relay").await?;
    for transport in ["h2", "json"] {
        let (_expose, did) = expose_tcp(&relay, address, transport).await?;
        let options = format!(
            "-F none -i user -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
             -o 'ProxyCommand={KEYRELAY} connect {did} --relay {relay}'"
        );
        assert_eq!(shell(&format!("echo in | ssh {options} guest 'cat; echo out'"))?, "in\nout\n");
        shell(&format!("scp {options} sent guest:{here}/there; scp {options} guest:{here}/there back"))?;
        assert_eq!(shell("sha256sum <back; rm there back")?, shell("sha256sum <sent")?);
    }
    Ok(())
}
