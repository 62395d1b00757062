//! `--help`: the commands in groups, each with examples. clap itself has only one flat list.

use std::fmt::Write;

use clap::{Command, CommandFactory, builder::StyledStr};

use super::Cli;

/// The groups' headings and examples. A command belongs to the group that has its examples. The overview shows a
/// command's first example, and the command's own help shows them all.
const EXAMPLES: [(&str, &[&str]); 5] = [
    (
        "Run a gateway",
        &[
            "demo",
            "run --listen 127.0.0.1:8053 --backend 10.0.0.11",
            "run --config /etc/dnsgate/dnsgate.toml",
            "check --print",
            "check --config new.toml",
            "reload",
        ],
    ),
    (
        "Find what is wrong",
        &[
            "status",
            "status --json",
            "trace web.service.consul SRV",
            "trace web.service.consul --client 10.0.3.7",
            "doctor",
            "compare 127.0.0.1:53 127.0.0.1:8053 --names names.txt",
            "compare 10.0.0.21 10.0.0.22 10.0.0.23",
        ],
    ),
    (
        "Watch queries",
        &[
            "top",
            "top --once --json",
            "tail --service web",
            "tail --slow 100ms",
            "tail --client 10.0.3.0/24 --rcode nxdomain,servfail",
        ],
    ),
    (
        "Change the running gateway",
        &[
            "backend drain 10.0.0.11 --for 1h",
            "backend drain server-1",
            "backend resume server-1 --wait 2m",
            "override set web.service.consul A 10.0.1.5 --for 30m",
            "override list",
            "override remove web.service.consul",
            "cache list service.consul",
            "cache flush web.service.consul",
            "log-level debug --for 10m",
        ],
    ),
    (
        "Set up the host",
        &[
            "nft show",
            "nft apply",
            "nft remove",
            "nft bypass",
            "generate completions bash",
            "generate man /usr/local/share/man/man1",
        ],
    ),
];

/// The whole command line, with its help.
pub fn command() -> Command {
    let command = Cli::command().mut_subcommands(|subcommand| with_examples(subcommand, ""));
    let template = overview(&command);
    command.help_template(template)
}

/// `parents` are the words before this command's name, each with a space after it.
fn with_examples(command: Command, parents: &str) -> Command {
    let words = format!("{parents}{} ", command.get_name());
    let header = *command.get_styles().get_header();
    let mut text = StyledStr::new();
    let _ = write!(text, "{header}Examples:{header:#}");
    for example in EXAMPLES.iter().flat_map(|(_, examples)| *examples) {
        if format!("{example} ").starts_with(&words) {
            let _ = write!(text, "\n  dnsgate {example}");
        }
    }
    command
        .after_help(text)
        .mut_subcommands(|subcommand| with_examples(subcommand, &words))
}

fn overview(command: &Command) -> StyledStr {
    let styles = command.get_styles();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    let dim = anstyle::Style::new().dimmed();
    let name_of = |example: &'static str| example.split(' ').next().unwrap_or_default();
    let mut text = StyledStr::from("{about}\n\n{usage-heading} {usage}\n");
    for (heading, examples) in EXAMPLES {
        let _ = write!(text, "\n{header}{heading}:{header:#}\n");
        for of_one_command in examples.chunk_by(|a, b| name_of(a) == name_of(b)) {
            let example = of_one_command[0];
            let name = name_of(example);
            let about = command.find_subcommand(name).and_then(Command::get_about);
            let about = about.map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(text, "  {literal}{name:9}{literal:#}  {about}");
            let _ = writeln!(text, "  {:9}  {dim}$ dnsgate {example}{dim:#}", "");
        }
    }
    let _ = write!(
        text,
        "\n{header}Options:{header:#}\n{{options}}\n\n`dnsgate COMMAND --help` lists a command's flags, with more examples."
    );
    text
}
