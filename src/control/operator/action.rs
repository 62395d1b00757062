//! The commands that change something, and their receipts.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tracing::info;

use super::{BackendChoice, Interventions, LevelChange, Override, Term, drain, overrides};
use crate::{
    config::{Config, LogLevel},
    control::{health::ZoneReport, logging::AUDIT},
    policy::{DomainName, FixedType, Policy},
};

/// Anything longer is a typing mistake, or belongs in the configuration.
const LONGEST_TERM: Duration = Duration::from_secs(366 * 86_400);
const LONGEST_TTL: Duration = Duration::from_secs(86_400);

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Drain {
        backend: BackendChoice,
        duration: Option<Duration>,
    },
    Resume {
        backend: BackendChoice,
    },
    SetOverride {
        #[serde(deserialize_with = "DomainName::deserialize_any")]
        name: DomainName,
        rtype: FixedType,
        values: Vec<String>,
        ttl: Duration,
        duration: Duration,
    },
    RemoveOverride {
        #[serde(deserialize_with = "DomainName::deserialize_any")]
        name: DomainName,
        rtype: Option<FixedType>,
    },
    SetLogLevel {
        level: LogLevel,
        duration: Option<Duration>,
    },
}

/// What a command did, in lines for the operator and the log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub done: Vec<String>,
    pub warnings: Vec<String>,
}

impl Receipt {
    pub fn of(done: String) -> Self {
        Self {
            done: vec![done],
            warnings: Vec::new(),
        }
    }

    pub fn log(&self, uid: u32) {
        for line in &self.done {
            info!(target: AUDIT, uid, "{line}");
        }
    }
}

/// Reads the value of `--for`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    check_duration(parse_with_units(text)?)
}

/// Reads the value of `--ttl`.
pub fn parse_ttl(text: &str) -> Result<Duration, String> {
    match parse_with_units(text)? {
        ttl if ttl.subsec_nanos() > 0 => Err("a TTL is a whole number of seconds".into()),
        ttl if ttl > LONGEST_TTL => {
            Err("the longest TTL is a day, since nothing takes an answer back from a client".into())
        }
        ttl => Ok(ttl),
    }
}

fn parse_with_units(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it like 90s, 15m or 2h"))?;
    // To humantime `30M` is thirty months, which nobody means here.
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err(
            "M stands for months; write minutes like 30m, and longer times like 30d".into(),
        );
    }
    Ok(duration)
}

fn check_duration(duration: Duration) -> Result<Duration, String> {
    match duration {
        Duration::ZERO => {
            Err("a duration of zero would end at once; write it like 90s, 15m or 2h".into())
        }
        _ if duration > LONGEST_TERM => {
            Err("the longest duration is a year; for more, change the configuration".into())
        }
        _ => Ok(duration),
    }
}

impl Action {
    pub(super) fn is_saved(&self) -> bool {
        !matches!(self, Self::SetLogLevel { .. })
    }

    /// What would be in force after this action. `policy` has no overrides in it.
    pub(super) fn apply(
        &self,
        before: &Interventions,
        uid: u32,
        now: SystemTime,
        config: &Config,
        policy: &Policy,
        zones: &[ZoneReport],
    ) -> Result<(Interventions, Receipt), String> {
        let term = |duration: Option<Duration>| -> Result<Term, String> {
            let until = match duration {
                Some(duration) => Some(now + check_duration(duration)?),
                None => None,
            };
            Ok(Term {
                uid,
                since: now,
                until,
            })
        };
        let mut after = before.successor();
        let receipt = match self {
            Self::Drain { backend, duration } => {
                drain::drain(&mut after, backend, term(*duration)?, zones)?
            }
            Self::Resume { backend } => drain::resume(&mut after, backend, zones)?,
            Self::SetOverride {
                name,
                rtype,
                values,
                ttl,
                duration,
            } => {
                let new = Override::new(
                    name.clone(),
                    *rtype,
                    values.clone(),
                    *ttl,
                    term(Some(*duration))?,
                )?;
                overrides::set(&mut after.overrides, new, policy)?
            }
            Self::RemoveOverride { name, rtype } => {
                overrides::remove(&mut after.overrides, name, *rtype, policy)?
            }
            Self::SetLogLevel {
                level,
                duration: None,
            } if *level == config.log.level => {
                after.log_level = None;
                Receipt::of(format!("set the log level {level}, as configured"))
            }
            Self::SetLogLevel { level, duration } => {
                let change = after.log_level.insert(LevelChange {
                    level: *level,
                    term: term(*duration)?,
                });
                Receipt::of(format!("set the {change}"))
            }
        };
        Ok((after, receipt))
    }
}
