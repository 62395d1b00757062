//! The names that the load asks for. All the questions of one set have the same length.

use crate::dns;

/// More SRV records than this do not fit in the 1,232 bytes that the load offers.
const MOST_THAT_FIT: u16 = 20;

/// What every name stands for at a backend that replays Consul's answers.
#[derive(Clone, Copy)]
pub struct Service {
    pub record_type: u16,
    pub instances: u16,
}

pub struct Names {
    /// What follows the numbered label in each zone's questions.
    endings: Vec<Vec<u8>>,
    distinct: Option<u64>,
    asked: u64,
    service: Option<Service>,
}

impl Names {
    /// Names that never repeat, spread evenly over `zones`.
    pub fn new_each_time(zones: &[String]) -> Self {
        let ending = |zone| {
            let labels = dns::labels(&format!("service.{zone}"));
            [&labels[..], &dns::QUESTION_END].concat()
        };
        Self {
            endings: zones.iter().map(ending).collect(),
            distinct: None,
            asked: 0,
            service: None,
        }
    }

    /// The same `distinct` names over and over.
    pub fn repeating(zones: &[String], distinct: u64) -> Self {
        Self {
            distinct: Some(distinct),
            ..Self::new_each_time(zones)
        }
    }

    /// The same names, asked with EDNS for the records of `service`.
    pub fn of(mut self, service: Service) -> Self {
        for ending in &mut self.endings {
            let type_at = ending.len() - 4;
            ending[type_at..type_at + 2].copy_from_slice(&service.record_type.to_be_bytes());
        }
        Self {
            service: Some(service),
            ..self
        }
    }

    pub fn next_number(&mut self) -> u64 {
        self.asked += 1;
        // A prime stride visits every name of the set, but not in the order of its neighbours.
        self.distinct
            .map_or(self.asked, |distinct| self.asked * 7919 % distinct)
    }

    pub fn write_query(&self, id: u16, number: u64, out: &mut Vec<u8>) {
        out.extend(dns::query_header(id, self.service.is_some()));
        self.write_question(number, out);
        if self.service.is_some() {
            out.extend(dns::CLIENT_OPT);
        }
    }

    pub fn is_answered_by(&self, number: u64, reply: &[u8], scratch: &mut Vec<u8>) -> bool {
        scratch.clear();
        self.write_question(number, scratch);
        match self.service {
            Some(Service { instances, .. }) => dns::has_records(
                reply,
                scratch,
                Some(instances).filter(|instances| *instances <= MOST_THAT_FIT),
            ),
            None => dns::is_right(reply, scratch),
        }
    }

    fn write_question(&self, number: u64, out: &mut Vec<u8>) {
        let digit = |place: u64| b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
        out.extend([9, b'n']);
        out.extend([7, 6, 5, 4, 3, 2, 1, 0].map(digit));
        out.extend(&self.endings[number as usize % self.endings.len()]);
    }
}
