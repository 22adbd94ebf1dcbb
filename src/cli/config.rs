//! Makes each `serve` flag a variable and a config key too. A flag beats a variable, which beats the file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgAction, Command};
use toml::{Spanned, Value};

const SERVE: &str = "serve";
const CONFIG: &str = "config";
/// Its URLs may hold a password, so its value is never shown.
const CLUSTER: &str = "cluster";
const ADMISSION_LISTS: [&str; 2] = ["allowed_dids", "operator"];

pub fn with_sources(command: Command) -> Result<Command> {
    let command = command.mut_subcommand(SERVE, |serve| serve.mut_args(with_variable));
    let Some(serve) = command.find_subcommand(SERVE) else { return Ok(command) };
    let early = command.clone().ignore_errors(true).try_get_matches().ok();
    let Some(early) = early.as_ref().and_then(|matches| matches.subcommand_matches(SERVE)) else { return Ok(command) };
    check_variables(serve)?;
    let Some(path) = early.get_one::<PathBuf>(CONFIG) else { return Ok(command) };
    let defaults = read_file(path, serve)?;
    let has_entries = |id: &str| early.contains_id(id) || defaults.get(id).is_some_and(|values| !values.is_empty());
    if ADMISSION_LISTS.iter().any(|id| defaults.contains_key(*id)) && !ADMISSION_LISTS.into_iter().any(has_entries) {
        bail!(
            "{}: an empty allowed-dids or operator list would admit every key; name a DID, or remove the line if you mean that",
            path.display()
        );
    }
    Ok(command.mut_subcommand(SERVE, |serve| {
        serve.mut_args(|arg| match defaults.get(arg.get_id().as_str()) {
            Some(values) => arg.default_values(values),
            None => arg,
        })
    }))
}

/// A mistake in the flags, without any secret that it would repeat.
pub fn masked(mut error: clap::Error) -> clap::Error {
    if error.get(ContextKind::InvalidArg).is_some_and(|arg| arg.to_string().starts_with(&format!("--{CLUSTER} "))) {
        error.insert(ContextKind::InvalidValue, ContextValue::String("…".into()));
    }
    error
}

fn shown(arg: &Arg, value: &str) -> String {
    if arg.get_id() == CLUSTER { "\"…\"".into() } else { format!("{value:?}") }
}

fn with_variable(arg: Arg) -> Arg {
    let variable = |flag: String| flag.to_uppercase().replace('-', "_");
    let ours = variable(format!("keyrelay-{}", arg.get_long().unwrap_or_default()));
    let (mut arg, theirs) = super::deployed::alias(arg);
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        arg = arg
            .action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .value_name("BOOL")
            .hide_possible_values(true);
        arg = arg.default_missing_value("true").default_value("false").hide_default_value(true).required(false);
        arg = arg.value_parser(clap::builder::BoolishValueParser::new());
    }
    let is_set = |name: &String| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    arg.env(theirs.map(variable).filter(|theirs| is_set(theirs) && !is_set(&ours)).unwrap_or(ours))
        .hide_env_values(true)
}

/// Left to clap, a bad variable would be reported under the name of its flag.
fn check_variables(serve: &Command) -> Result<()> {
    for arg in serve.get_arguments() {
        if let Some((name, Ok(value))) = arg.get_env().map(|name| (name, std::env::var(name))) {
            check_value(arg, &value)
                .map_err(|why| anyhow!("the variable {} is {}: {why}", name.display(), shown(arg, &value)))?;
        }
    }
    Ok(())
}

/// The file's values by argument id, or all its mistakes together.
fn read_file(path: &Path, serve: &Command) -> Result<BTreeMap<String, Vec<String>>> {
    let text = keyrelay::files::read_text(path)?;
    let place = |offset: usize| format!("{}, line {}", path.display(), text[..offset].matches('\n').count() + 1);
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error: toml::de::Error| {
        let place = place(error.span().map_or(0, |span| span.start));
        anyhow!("{place}: {}; write lines such as hostname = \"relay.example.com\"", error.message())
    })?;
    let (mut values, mut mistakes) = (BTreeMap::new(), BTreeMap::new());
    for (key, value) in table {
        let why = match read_entry(serve, key.get_ref(), value).map(|(id, read)| values.insert(id, read)) {
            Ok(None) => continue,
            Ok(Some(_)) => "it is set twice, in two spellings".to_owned(),
            Err(why) => why,
        };
        mistakes.insert(key.span().start, format!("{}: {}: {why}", place(key.span().start), key.get_ref()));
    }
    if !mistakes.is_empty() {
        bail!(mistakes.into_values().collect::<Vec<_>>().join("\n       "));
    }
    Ok(values)
}

fn read_entry(serve: &Command, key: &str, value: Value) -> Result<(String, Vec<String>), String> {
    let flag = key.replace('_', "-");
    let arg = serve.get_arguments().find(|arg| arg.get_long() == Some(&flag) && arg.get_id() != CONFIG);
    let arg = arg.ok_or("there is no such setting; the keys are the flags in `keyrelay serve --help`")?;
    let items = match value {
        Value::Array(items) if matches!(arg.get_action(), ArgAction::Append) => items,
        one => vec![one],
    };
    let as_text = |item| {
        let text = match item {
            Value::String(text) => text,
            Value::Array(_) | Value::Table(_) => return Err("it takes one value".to_owned()),
            other => other.to_string(),
        };
        check_value(arg, &text).map_err(|why| format!("{} will not do: {why}", shown(arg, &text)))?;
        Ok(text)
    };
    Ok((arg.get_id().to_string(), items.into_iter().map(as_text).collect::<Result<_, _>>()?))
}

fn check_value(arg: &Arg, text: &str) -> Result<(), String> {
    let alone = Arg::new("value").value_parser(arg.get_value_parser().clone()).action(ArgAction::Append);
    let alone = Command::new("").no_binary_name(true).arg(alone.value_delimiter(arg.get_value_delimiter()));
    alone.try_get_matches_from(["--", text]).map(drop).map_err(|error| {
        let choices: Vec<_> = arg.get_value_parser().possible_values().into_iter().flatten().collect();
        let choices: Vec<_> = choices.iter().filter(|it| !it.is_hide_set()).map(|it| it.get_name()).collect();
        match std::error::Error::source(&error) {
            Some(cause) if choices.is_empty() => cause.to_string(),
            None if choices.is_empty() => "it must not be empty".to_owned(),
            _ => format!("write one of {}", choices.join(", ")),
        }
    })
}
