//! Diagnosis of the host and of Consul.
