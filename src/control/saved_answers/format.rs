//! The file: a line of JSON, then the answers as protobuf messages behind their lengths, then a CRC-32 of it all.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{clock::Timestamp, source::ZoneSource};
use crate::{
    backend::Health,
    engine::{Freshness, StoredAnswer},
    host::StateFile,
    policy::DomainName,
};

const VERSION: u32 = 1;
/// Room for tens of thousands of zones.
const MAX_HEADER_BYTES: u64 = 16 << 20;
/// A record holds two DNS messages at most.
const MAX_RECORD_BYTES: usize = 1 << 18;
const CHECKSUM_BYTES: u64 = 4;
/// A record names one by its position.
const HEALTHS: [Health; 5] = [
    Health::Good,
    Health::Stale,
    Health::Returning,
    Health::Wrong,
    Health::Silent,
];
const DAMAGED: &str = "it is damaged or cut short";

pub(super) fn file_in(state_dir: &Path) -> StateFile {
    StateFile::new(state_dir, "answers", "last good answers", VERSION)
}

#[derive(Serialize, Deserialize)]
struct Header {
    saved: Timestamp,
    zones: Vec<ZoneSource>,
}

#[derive(Message)]
struct Record {
    /// A position in the header's zones.
    #[prost(uint32, tag = 1)]
    zone: u32,
    /// At the header's time. It is negative for an answer that came while the file was written.
    #[prost(sint64, tag = 2)]
    age_micros: i64,
    #[prost(string, tag = 3)]
    backend: String,
    #[prost(uint32, tag = 4)]
    health: u32,
    #[prost(bytes = "vec", tag = 5)]
    query: Vec<u8>,
    #[prost(bytes = "vec", tag = 6)]
    message: Vec<u8>,
}

pub(super) struct Writer<W> {
    out: W,
    checksum: crc32fast::Hasher,
    zones: HashMap<DomainName, u32>,
    began: Instant,
}

impl<W: Write> Writer<W> {
    pub fn begin(file: &StateFile, out: W, zones: &[ZoneSource]) -> io::Result<Self> {
        let positions = zones
            .iter()
            .map(|zone| zone.name.clone())
            .zip(0..)
            .collect();
        let mut writer = Self {
            out,
            checksum: crc32fast::Hasher::new(),
            zones: positions,
            began: Instant::now(),
        };
        let mut line = Vec::new();
        file.write_json_line(
            &mut line,
            &Header {
                saved: Timestamp::now(),
                zones: zones.to_vec(),
            },
        )?;
        writer.write(&line)?;
        Ok(writer)
    }

    /// `now` is the moment of the answers' ages. When the file is read, a later answer replaces an earlier one.
    pub fn append(
        &mut self,
        answers: impl Iterator<Item = StoredAnswer>,
        now: Instant,
    ) -> io::Result<()> {
        let since_header = (now - self.began).as_micros() as i64;
        for StoredAnswer {
            zone,
            query,
            message,
            age,
            backend,
            health,
            ..
        } in answers
        {
            let Some(&zone) = self.zones.get(&zone) else {
                continue;
            };
            let health = HEALTHS
                .iter()
                .take_while(|&&listed| listed != health)
                .count() as u32;
            let age_micros = age.as_micros() as i64 - since_header;
            let record = Record {
                zone,
                age_micros,
                backend: backend.to_string(),
                health,
                query,
                message,
            };
            let bytes = record.encode_to_vec();
            self.write(&(bytes.len() as u32).to_be_bytes())?;
            self.write(&bytes)?;
        }
        Ok(())
    }

    pub fn output(&mut self) -> &mut W {
        &mut self.out
    }

    pub fn end(mut self) -> io::Result<()> {
        self.out.write_all(&self.checksum.finalize().to_be_bytes())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.out.write_all(bytes)
    }
}

/// Passes on each answer of a zone that is still among `zones`, with its age at `now`. A damaged file passes on none.
pub(super) fn read(
    file: &StateFile,
    opened: File,
    (zones, now): (&[ZoneSource], &Timestamp),
    mut visit: impl FnMut(StoredAnswer),
) -> Result<()> {
    let checked_bytes = opened.metadata()?.len().saturating_sub(CHECKSUM_BYTES);
    let mut input = BufReader::with_capacity(1 << 16, opened);
    let mut line = Vec::new();
    input
        .by_ref()
        .take(MAX_HEADER_BYTES)
        .read_until(b'\n', &mut line)?;
    // Before the checksum, which a later version may compute differently.
    let header: Header = file.parse_json(str::from_utf8(&line).context(DAMAGED)?)?;
    input.rewind()?;
    ensure!(has_right_checksum(&mut input, checked_bytes)?, DAMAGED);

    let current: HashMap<_, _> = zones.iter().map(|zone| (&zone.name, zone)).collect();
    let is_kept = |saved: &&ZoneSource| {
        current
            .get(&saved.name)
            .is_some_and(|zone| zone.has_same_data_as(saved))
    };
    let kept: Vec<_> = header
        .zones
        .iter()
        .map(|saved| Some(saved).filter(is_kept))
        .collect();
    let down_micros = i64::try_from(now.since(&header.saved).as_micros()).unwrap_or(i64::MAX);

    input.seek(io::SeekFrom::Start(line.len() as u64))?;
    let mut records = input.take(checked_bytes.saturating_sub(line.len() as u64));
    let mut bytes = Vec::new();
    while records.limit() > 0 {
        let length = read_u32(&mut records).context(DAMAGED)? as usize;
        ensure!(length <= MAX_RECORD_BYTES, DAMAGED);
        bytes.resize(length, 0);
        records.read_exact(&mut bytes).context(DAMAGED)?;
        let Record {
            zone,
            age_micros,
            backend,
            health,
            query,
            message,
        } = Record::decode(&*bytes).context(DAMAGED)?;
        let Some(zone) = kept.get(zone as usize).context(DAMAGED)? else {
            continue;
        };
        visit(StoredAnswer {
            zone: zone.name.clone(),
            query,
            message,
            age: Duration::from_micros(
                age_micros
                    .saturating_add(down_micros)
                    .try_into()
                    .unwrap_or(0),
            ),
            backend: backend.parse().context(DAMAGED)?,
            health: *HEALTHS.get(health as usize).context(DAMAGED)?,
            freshness: Freshness::LastGood,
        });
    }
    Ok(())
}

fn has_right_checksum(input: &mut impl BufRead, checked_bytes: u64) -> io::Result<bool> {
    let (mut checked, mut checksum) = (input.take(checked_bytes), crc32fast::Hasher::new());
    while let chunk @ [_, ..] = checked.fill_buf()? {
        let length = chunk.len();
        checksum.update(chunk);
        checked.consume(length);
    }
    Ok(read_u32(input)? == checksum.finalize())
}

fn read_u32(input: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes)?;
    Ok(u32::from_be_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use hickory_proto::op::Message;

    use super::*;

    const SAMPLE: &[u8] = include_bytes!("../../../tests/samples/answers");

    /// What a file with these bytes holds for the default zone, one minute after the sample was saved.
    fn read_bytes(bytes: &[u8]) -> (Result<()>, Vec<StoredAnswer>) {
        let folder = tempfile::tempdir().unwrap();
        let file = file_in(folder.path());
        fs::write(file.path(), bytes).unwrap();
        let line = SAMPLE.split(|&byte| byte == b'\n').next().unwrap();
        let mut now = serde_json::from_slice::<serde_json::Value>(line).unwrap()["saved"].take();
        now["uptime_ms"] = (now["uptime_ms"].as_u64().unwrap() + 60_000).into();
        let (zones, now) = (
            [ZoneSource::of(&Default::default())],
            serde_json::from_value(now).unwrap(),
        );
        let mut answers = Vec::new();
        (
            read(
                &file,
                File::open(file.path()).unwrap(),
                (&zones, &now),
                |answer| answers.push(answer),
            ),
            answers,
        )
    }

    #[test]
    fn version_1_still_opens() {
        let (result, answers) = read_bytes(SAMPLE);
        result.unwrap();
        let [answer] = &answers[..] else {
            panic!("{answers:?}")
        };
        assert_eq!(
            (
                answer.zone.as_str(),
                answer.health,
                answer.age.as_secs() / 10
            ),
            ("consul", Health::Good, 6)
        );
        assert_eq!(answer.backend.to_string(), "127.0.0.1:8600");
        assert_eq!(
            Message::from_vec(&answer.query).unwrap().queries[0]
                .name
                .to_string(),
            "web.service.consul."
        );
        assert_eq!(
            Message::from_vec(&answer.message).unwrap().answers[0]
                .data
                .ip_addr(),
            Some([10, 1, 0, 7].into())
        );
    }

    #[test]
    fn any_cut_or_flipped_bit_yields_an_error_and_no_answer() {
        for at in 0..SAMPLE.len() {
            let mut flipped = SAMPLE.to_vec();
            flipped[at] ^= 1 << (at % 8);
            for bytes in [&SAMPLE[..at], &flipped] {
                let (result, answers) = read_bytes(bytes);
                assert!(result.is_err() && answers.is_empty(), "at byte {at}");
            }
        }
    }
}
