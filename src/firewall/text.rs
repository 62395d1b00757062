//! Prints a table in nft's own syntax, for people. What is installed never passes through this text.

use std::fmt::{self, Display, Formatter};

use nftables::{
    expr::{BinaryOperation, Expression, NamedExpression, Payload, SetItem},
    stmt::{Counter, NAT, Operator, Statement},
};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::{NAME, NftTable, table::DYNAMIC_SET_SIZE};

impl Display for NftTable {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "table inet {NAME} {{")?;
        for name in self.counters() {
            writeln!(f, "\tcounter {name} {{ }}")?;
        }
        for (name, set) in &self.sets {
            writeln!(f, "\n\tset {name} {{\n\t\ttype {}", keyword(set.kind))?;
            match set.timeout {
                Some(seconds) => {
                    writeln!(f, "\t\tsize {DYNAMIC_SET_SIZE}\n\t\ttimeout {seconds}s")?
                }
                None => writeln!(f, "\t\tflags interval")?,
            }
            if !set.elements.is_empty() {
                writeln!(
                    f,
                    "\t\telements = {{ {} }}",
                    joined(set.elements.iter().map(expression), ", ")
                )?;
            }
            writeln!(f, "\t}}")?;
        }
        for (chain, rules) in &self.chains {
            let (kind, hook) = (keyword(chain.kind), keyword(chain.hook));
            writeln!(f, "\n\tchain {} {{", chain.name)?;
            writeln!(
                f,
                "\t\ttype {kind} hook {hook} priority {}; policy accept;",
                chain.priority
            )?;
            for rule in rules {
                writeln!(
                    f,
                    "\t\t{} comment \"{}\"",
                    joined(rule.terms.iter().map(statement), " "),
                    rule.comment
                )?;
            }
            writeln!(f, "\t}}")?;
        }
        writeln!(f, "}}")
    }
}

fn joined(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}

/// The crate's plain variants serialise as nft's keywords. Anything else is shown as JSON rather than hidden.
fn keyword(value: impl Serialize) -> String {
    match json!(value) {
        Json::String(word) => word,
        other => other.to_string(),
    }
}

fn statement(statement: &Statement) -> String {
    match statement {
        Statement::Match(test)
            if matches!(test.op, Operator::EQ | Operator::IN)
                && !matches!(test.left, Expression::BinaryOperation(_)) =>
        {
            format!("{} {}", expression(&test.left), expression(&test.right))
        }
        Statement::Match(test) => {
            format!(
                "{} {} {}",
                expression(&test.left),
                keyword(test.op),
                expression(&test.right)
            )
        }
        Statement::Counter(Counter::Named(name)) => format!("counter name \"{name}\""),
        Statement::Mangle(change) => format!(
            "{} set {}",
            expression(&change.key),
            expression(&change.value)
        ),
        Statement::Redirect(Some(NAT {
            port: Some(port), ..
        })) => format!("redirect to :{}", expression(port)),
        Statement::DNAT(Some(NAT {
            addr: None,
            port: Some(port),
            ..
        })) => format!("dnat to :{}", expression(port)),
        Statement::Set(update) => format!(
            "{} {} {{ {} }}",
            keyword(update.op),
            update.set,
            expression(&update.elem)
        ),
        Statement::Drop(_) => "drop".into(),
        other => keyword(other),
    }
}

fn expression(value: &Expression) -> String {
    match value {
        Expression::BinaryOperation(operation) => match &**operation {
            BinaryOperation::AND(left, right) => {
                format!("{} & {}", expression(left), expression(right))
            }
            other => keyword(other),
        },
        Expression::Named(NamedExpression::Payload(Payload::PayloadField(payload))) => {
            format!("{} {}", payload.protocol, payload.field)
        }
        Expression::Named(NamedExpression::Meta(meta)) => format!("meta {}", keyword(meta.key)),
        Expression::Named(NamedExpression::CT(ct)) => format!("ct {}", ct.key),
        Expression::Named(NamedExpression::Prefix(prefix)) => {
            format!("{}/{}", expression(&prefix.addr), prefix.len)
        }
        Expression::Named(NamedExpression::Fib(fib)) => {
            format!(
                "fib {} {}",
                joined(fib.flags.iter().map(keyword), " . "),
                keyword(fib.result)
            )
        }
        Expression::Named(NamedExpression::Set(items)) => {
            let items = items.iter().map(|item| match item {
                SetItem::Element(element) => expression(element),
                other => keyword(other),
            });
            format!("{{ {} }}", joined(items, ", "))
        }
        other => keyword(other),
    }
}
