//! The names that the load asks for. All the questions of one set have the same length.

use std::net::Ipv4Addr;

use crate::dns;

/// More SRV records than this do not fit in the 1,232 bytes that the load offers.
const MOST_THAT_FIT: u16 = 20;
/// Where new names begin: above every service that a scenario registers.
const FIRST_NEW: u64 = 1 << 20;

pub fn service_name(number: u64) -> String {
    format!("n{number:08x}")
}

/// What a real Consul has for every name of a set.
#[derive(Clone, Copy)]
pub struct Records {
    pub record_type: u16,
    pub count: u16,
}

enum Order {
    New,
    Repeating {
        distinct: u64,
    },
    /// The sum of the weights up to each name.
    Weighted {
        bounds: Vec<f64>,
    },
}

pub struct Names {
    /// What follows the numbered label in each zone's questions.
    endings: Vec<Vec<u8>>,
    order: Order,
    asked: u64,
    /// Without them, the instant backend's one address is expected.
    records: Option<Records>,
}

impl Names {
    /// Names that never repeat, spread evenly over `zones`.
    pub fn new_each_time(zones: &[impl AsRef<str>]) -> Self {
        let ending = |zone: &str| {
            let labels = dns::labels(&format!("service.{zone}"));
            [&labels[..], &dns::QUESTION_END].concat()
        };
        Self {
            endings: zones.iter().map(|zone| ending(zone.as_ref())).collect(),
            order: Order::New,
            asked: 0,
            records: None,
        }
    }

    /// The same `distinct` names over and over.
    pub fn repeating(distinct: u64) -> Self {
        Self {
            order: Order::Repeating { distinct },
            ..Self::new_each_time(&["consul"])
        }
    }

    /// Random names among `distinct`, of which the one of rank k has weight 1/k.
    pub fn zipf(distinct: u64) -> Self {
        let (mut bounds, mut total) = (Vec::new(), 0.0);
        for rank in 1..=distinct {
            total += 1.0 / rank as f64;
            bounds.push(total);
        }
        Self {
            order: Order::Weighted { bounds },
            ..Self::new_each_time(&["consul"])
        }
    }

    /// The same names, asked with EDNS for `records`.
    pub fn expecting(mut self, records: Records) -> Self {
        for ending in &mut self.endings {
            let type_at = ending.len() - 4;
            ending[type_at..type_at + 2].copy_from_slice(&records.record_type.to_be_bytes());
        }
        self.records = Some(records);
        self
    }

    pub fn next_number(&mut self) -> u64 {
        self.asked += 1;
        match &self.order {
            Order::New => FIRST_NEW + self.asked,
            // A prime stride visits every name of the set, but not in the order of its neighbours.
            Order::Repeating { distinct } => self.asked * 7919 % distinct,
            Order::Weighted { bounds } => {
                let point = fastrand::f64() * bounds[bounds.len() - 1];
                bounds.partition_point(|bound| *bound < point) as u64
            }
        }
    }

    pub fn write_query(&self, id: u16, number: u64, out: &mut Vec<u8>) {
        out.extend(dns::query_header(id, self.records.is_some()));
        self.write_question(number, out);
        if self.records.is_some() {
            out.extend(dns::CLIENT_OPT);
        }
    }

    /// The instant backend's address for a name.
    pub fn address_of(&self, number: u64) -> Ipv4Addr {
        let mut question = Vec::new();
        self.write_question(number, &mut question);
        dns::address_of(&question).into()
    }

    pub fn is_answered_by(&self, number: u64, reply: &[u8], scratch: &mut Vec<u8>) -> bool {
        scratch.clear();
        self.write_question(number, scratch);
        match self.records {
            Some(Records { count, .. }) if count <= MOST_THAT_FIT => {
                dns::has_records(reply, scratch, Some(count))
            }
            Some(_) => dns::has_records(reply, scratch, None),
            None => dns::is_right(reply, scratch),
        }
    }

    /// The first label is [`service_name`], written here without an allocation.
    fn write_question(&self, number: u64, out: &mut Vec<u8>) {
        let digit = |place: u64| b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
        out.extend([9, b'n']);
        out.extend([7, 6, 5, 4, 3, 2, 1, 0].map(digit));
        out.extend(&self.endings[number as usize % self.endings.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_rank_k_is_asked_for_a_kth_as_often_as_the_first() {
        fastrand::seed(1);
        let (mut names, mut counts) = (Names::zipf(1000), [0.0_f64; 1000]);
        for _ in 0..200_000 {
            counts[names.next_number() as usize] += 1.0;
        }
        for rank in [2, 10, 50] {
            let ratio = counts[0] / counts[rank - 1] / rank as f64;
            assert!((ratio - 1.0).abs() < 0.15, "rank {rank}: {ratio}");
        }
    }
}
