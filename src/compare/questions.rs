//! The questions to compare, and the file that lists them: `NAME [TYPE]` lines, or a query log.

use std::{
    collections::BTreeSet,
    io::{BufRead, Read},
    net::IpAddr,
};

use anyhow::{Context, bail};
use hickory_proto::rr::RecordType;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    engine::Outcome,
    text::{name_text, parse_name, parse_type, printable, reverse_name_text, type_text},
};

/// This many questions take about 100 MB, and an hour at the usual pace.
const MAX_QUESTIONS: usize = 1_000_000;
/// Several times the longest line of a query log.
const MAX_LINE_BYTES: usize = 16 * 1024;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct NameAndType {
    /// In lower case, as [`name_text`] writes names.
    pub name: Box<str>,
    #[serde(rename = "type", serialize_with = "as_type_text")]
    pub qtype: u16,
}

fn as_type_text<S: Serializer>(qtype: &u16, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&type_text(*qtype))
}

impl NameAndType {
    pub fn parse(name: &str, qtype: &str) -> Result<Self, String> {
        let mut labels =
            parse_name(name).map_err(|why| format!("{name:?} is not a name: {why}"))?;
        for label in &mut labels {
            label.make_ascii_lowercase();
        }
        Ok(Self {
            name: name_text(labels.iter().map(Vec::as_slice)).into(),
            qtype: parse_type(qtype).map_err(|why| format!("{qtype:?} is not a type: {why}"))?,
        })
    }

    fn is_transfer(&self) -> bool {
        matches!(self.qtype.into(), RecordType::AXFR | RecordType::IXFR)
    }
}

/// Each question of a file once, in the order of the alphabet. A log of any length takes the memory of its distinct
/// questions.
pub fn read(mut file: impl BufRead) -> anyhow::Result<BTreeSet<NameAndType>> {
    let mut questions = BTreeSet::new();
    let mut line = Vec::new();
    for number in 1_u64.. {
        line.clear();
        let mut bounded = file.by_ref().take(MAX_LINE_BYTES as u64);
        if bounded.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let question = parse_line(&line).map_err(anyhow::Error::msg);
        questions.extend(question.with_context(|| format!("line {number}"))?);
        if questions.len() > MAX_QUESTIONS {
            bail!("line {number}: more than {MAX_QUESTIONS} different questions; split the file");
        }
    }
    Ok(questions)
}

fn parse_line(bytes: &[u8]) -> Result<Option<NameAndType>, String> {
    if bytes.contains(&0) {
        return Err("this is not UTF-8 text; unpack the file, or save it as UTF-8".into());
    }
    let text = String::from_utf8_lossy(bytes);
    let line = text.trim_start_matches('\u{feff}').trim();
    if line.contains('\r') {
        return Err("lines end with CR alone; save the file with LF or CRLF".into());
    }
    if bytes.len() == MAX_LINE_BYTES {
        return Err(format!("the line has {MAX_LINE_BYTES} bytes or more"));
    }
    if line.starts_with('{') {
        parse_logged(line, text.ends_with('\n'))
    } else {
        parse_typed(line)
    }
}

fn parse_typed(line: &str) -> Result<Option<NameAndType>, String> {
    let before_comment = |word: &&str| !word.starts_with(['#', ';']);
    let words: Vec<_> = line.split_whitespace().take_while(before_comment).collect();
    let (name, qtype) = match words[..] {
        [] => return Ok(None),
        [name] => (name, None),
        [name, qtype] => (name, Some(qtype)),
        [name, class, qtype] if class.eq_ignore_ascii_case("IN") => (name, Some(qtype)),
        _ => {
            return Err(format!(
                "expected a name and perhaps a type, such as \"web.service.consul SRV\", but found {} words",
                words.len()
            ));
        }
    };
    let question = match name.parse::<IpAddr>() {
        Ok(address) => NameAndType::parse(&reverse_name_text(address), qtype.unwrap_or("PTR"))?,
        Err(_) => {
            check_characters(name)?;
            NameAndType::parse(name, qtype.unwrap_or("A"))?
        }
    };
    if question.is_transfer() {
        return Err("a zone transfer cannot be compared; list the zone's names instead".into());
    }
    Ok(Some(question))
}

/// DNS allows any byte, but every server would deny `web.consul,SRV` alike, and so seem to agree.
fn check_characters(name: &str) -> Result<(), String> {
    let is_usual = |c: char| c.is_ascii_alphanumeric() || "-_/.*\\".contains(c);
    let remedy = match name.chars().find(|&c| !is_usual(c)) {
        None => return Ok(()),
        Some(odd) if odd.is_ascii() => format!(
            "{odd:?}; write the bare name, a space and the type, or \\{:03} if the name has that character",
            u32::from(odd)
        ),
        Some(odd) => format!("{odd:?}, which is not ASCII; write such a name in its xn-- form"),
    };
    Err(format!("\"{}\" contains {remedy}", printable(name)))
}

fn parse_logged(line: &str, is_ended: bool) -> Result<Option<NameAndType>, String> {
    #[derive(Deserialize)]
    struct LoggedQuery {
        // Both are null for a query with no readable question, but other JSON must not pass for a log.
        #[serde(deserialize_with = "Option::deserialize")]
        name: Option<String>,
        #[serde(rename = "type", deserialize_with = "Option::deserialize")]
        qtype: Option<String>,
        #[serde(default)]
        outcome: String,
    }

    let logged: LoggedQuery = match serde_json::from_str(line) {
        Ok(logged) => logged,
        // The gateway is still writing the last line.
        Err(error) if error.is_eof() && !is_ended => return Ok(None),
        Err(error) => {
            let why = error.to_string().replace(" at line 1 ", " at ");
            return Err(format!(
                "not a line of a query log: {}; remove the line",
                printable(&why)
            ));
        }
    };
    let (Some(name), Some(qtype)) = (logged.name, logged.qtype) else {
        return Ok(None);
    };
    let question = NameAndType::parse(&name, &qtype)?;
    if question.is_transfer() || logged.outcome == Outcome::Identity.as_str() {
        return Ok(None);
    }
    Ok(Some(question))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(file: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let questions = read(file.as_ref()).map_err(|error| format!("{error:#}"))?;
        let in_words =
            |question: NameAndType| format!("{} {}", question.name, type_text(question.qtype));
        Ok(questions.into_iter().map(in_words).collect())
    }

    #[test]
    fn reads_a_file_as_people_save_and_type_it() {
        let clean = listed("db.consul A\nweb.consul SRV\n").unwrap();
        assert_eq!(clean, ["db.consul A", "web.consul SRV"]);
        for file in [
            "\u{feff}db.consul\r\nweb.consul SRV\r\n",
            "  WEB.Consul.\tsrv \n\n\ndb.consul.\u{a0}a",
            "# names\n; more\ndb.consul # ours\nweb.consul IN SRV ; theirs\ndb.consul TYPE1\n",
        ] {
            assert_eq!(listed(file).unwrap(), clean, "{file:?}");
        }
        assert_eq!(listed(b"# caf\xe9\ndb.consul").unwrap(), ["db.consul A"]);
        assert_eq!(listed("10.0.0.7").unwrap(), ["7.0.0.10.in-addr.arpa PTR"]);
    }

    #[test]
    fn reads_a_query_log_that_is_still_being_written() {
        let log = r#"{"name":"Web.consul","type":"SRV","outcome":"cached"}
            {"name":"web.consul","type":"SRV"}
            {"name":"a\\027b.consul","type":"TYPE999"}
            {"name":null,"type":null,"outcome":"malformed"}
            {"name":"consul","type":"AXFR","outcome":"unsupported"}
            {"name":"id.server","type":"TXT","outcome":"identity"}
            {"name":"db.con"#;
        assert_eq!(
            listed(log).unwrap(),
            [r"a\027b.consul TYPE999", "web.consul SRV"]
        );
    }

    #[test]
    fn names_a_bad_line_and_its_cause() {
        for (line, cause) in [
            ("web.consul SVR", "not a type"),
            ("web.consul é!", "not a type"),
            ("web..consul", "empty label"),
            ("web.consul,SRV", "contains ','"),
            ("\"web.consul\" A", "contains '\"'"),
            ("\x1b[2J.consul", "\\027"),
            ("wéb.consul", "not ASCII"),
            ("web.consul A 10.0.0.1", "3 words"),
            ("consul AXFR", "zone transfer"),
            ("w\0e\0b\0", "not UTF-8"),
            ("# names\rweb.consul", "CR alone"),
            (r#"{"level":"INFO"}"#, "missing field `name`"),
            (r#"{"name":"web"#, "not a line of a query log"),
            (&"x".repeat(MAX_LINE_BYTES), "bytes or more"),
        ] {
            let error = listed(format!("db.consul\n\n{line}\n")).unwrap_err();
            assert!(
                error.starts_with("line 3: ") && error.contains(cause),
                "{error}"
            );
            assert!(!error.contains(char::is_control), "{error:?}");
        }
    }
}
