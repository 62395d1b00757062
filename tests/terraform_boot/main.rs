//! What the Terraform module puts on a VM, and its scripts. `terraform/check` tests its resources.

#[path = "../container/mod.rs"]
mod container;
#[path = "../support/mod.rs"]
mod support;

mod boot;
mod google;
mod operator;
mod project;
mod scripts;
