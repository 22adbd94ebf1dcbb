//! The reference pages and wire descriptions say what the code does.

use clap::Args;
use keyrelay::exchange::ErrorName;
use serde_json::Value;
use strum::VariantArray;

use crate::support::*;

#[test]
fn every_setting_is_documented_with_its_default() {
    let page = include_str!("../../docs/configuration.md");
    for setting in keyrelay::relay::Settings::augment_args(clap::Command::new("")).get_arguments() {
        let start = format!("| `--{}` |", setting.get_long().unwrap());
        let row = page.lines().find(|line| line.starts_with(&start)).unwrap_or_else(|| panic!("no row {start}"));
        for default in setting.get_default_values() {
            assert!(row.starts_with(&format!("{start} `{}` |", default.display())), "{row}");
        }
    }
}

#[tokio::test]
async fn every_failure_and_metric_is_documented() -> Result<()> {
    for name in ErrorName::VARIANTS {
        let row = format!("| {} | `{name}` |", name.status().as_u16());
        assert!(include_str!("../../docs/protocol.md").contains(&row), "{row}");
    }
    let relay = TestRelay::start().await?;
    let metrics = testkit::http::send(relay.admin, http::Request::get("/metrics").body("".into())?).await?;
    let names = str::from_utf8(metrics.body())?
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE keyrelay_")?.split(' ').next());
    let missing: Vec<_> =
        names.filter(|name| !include_str!("../../docs/operations.md").contains(&format!("`keyrelay_{name}"))).collect();
    assert_eq!(missing, [""; 0]);
    Ok(())
}

#[test]
fn every_guarantee_names_a_test_that_exists() {
    let read = |path: &str| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).expect(path);
    for name in include_str!("../../docs/security.md").split('`').skip(1).step_by(2) {
        if let Some((file, test)) = name.split_once("::") {
            assert!(read(&format!("tests/it/{file}.rs")).contains(&format!("fn {test}(")), "{name}");
        } else if name.ends_with(".rs") {
            assert!(read(name).contains("#[cfg(test)]"), "{name}");
        }
    }
}

/// The JSON examples of a page, one to a block.
pub fn examples(page: &str) -> Vec<Value> {
    page.split("```json\n")
        .skip(1)
        .map(|block| serde_json::from_str(block.split("```").next().unwrap()).unwrap())
        .collect()
}

/// A value with its strings blanked, so that ids and names need not match.
pub fn shape(value: &Value) -> Value {
    match value {
        Value::Object(members) => {
            members.iter().map(|(name, it)| (name, if name == "$type" { it.clone() } else { shape(it) })).collect()
        }
        Value::String(_) => "".into(),
        other => other.clone(),
    }
}

#[tokio::test]
async fn the_json_links_examples_are_what_goes_over_the_wire() -> Result<()> {
    let [registered, request, response, subscribe] = &examples(include_str!("../../proto/json-link.md"))[..] else {
        panic!()
    };
    let (relay, key) = (TestRelay::start().await?, new_key());
    let query = testkit::deployed::link_query(&key, &testkit::deployed::registration(relay.address, &key).await?, &[]);
    let target = format!("/xrpc/{}?{query}", testkit::deployed::SUBSCRIBE);
    let mut host = testkit::deployed::DeployedHost {
        socket: testkit::deployed::websocket(relay.address, "localhost", &target).await?,
    };
    assert_eq!(shape(&host.next("registered").await?), shape(registered));

    let call = relay.send(bid(&key).map(|_| request["rawBody"].as_str().unwrap().to_owned().into()));
    assert_eq!(shape(&host.answer(response.clone()).await?), shape(request));
    let reply = call.reply().await?;
    assert_eq!((json_of(&reply), reply.headers().get_all("set-cookie").iter().count()), (response["body"].clone(), 2));

    let _caller = testkit::deployed::websocket(relay.address, &name_of(&key), "/xrpc/a.b.c?cursor=7").await?;
    assert_eq!(shape(&host.next("subscribe").await?), shape(subscribe));
    Ok(())
}
