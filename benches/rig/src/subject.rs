//! The programs under test.

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    /// No gateway: the load asks a Consul server.
    Direct,
    /// A relay that does no DNS work.
    Floor,
    /// Default settings. Consul's API, where there is one, is read over HTTPS.
    Dnsgate,
    DnsgateHttp,
    /// No watch, and answers kept for a second.
    DnsgateMinTtl,
    /// Another dnsgate binary, with the settings of [`Self::Dnsgate`].
    Baseline,
    Dnsdist,
    Unbound,
    CoreDns,
    /// A Consul client agent with `use_cache`.
    CachingAgent,
}

impl Subject {
    pub const ALL: [Self; 10] = [
        Self::Direct,
        Self::Floor,
        Self::Dnsgate,
        Self::DnsgateHttp,
        Self::DnsgateMinTtl,
        Self::Baseline,
        Self::Dnsdist,
        Self::Unbound,
        Self::CoreDns,
        Self::CachingAgent,
    ];
    pub const PEERS: [Self; 3] = [Self::Dnsdist, Self::Unbound, Self::CoreDns];

    /// The name on the command line and in tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "consul-server",
            Self::Floor => "floor",
            Self::Dnsgate => "dnsgate",
            Self::DnsgateHttp => "dnsgate-http",
            Self::DnsgateMinTtl => "dnsgate-min-ttl",
            Self::Baseline => "baseline",
            Self::Dnsdist => "dnsdist",
            Self::Unbound => "unbound",
            Self::CoreDns => "coredns",
            Self::CachingAgent => "caching-agent",
        }
    }

    /// The label of this subject's row for one case of a scenario.
    pub fn label(self, case: &str) -> String {
        format!("{}, {case}", self.name())
    }

    pub fn is_dnsgate(self) -> bool {
        matches!(
            self,
            Self::Dnsgate | Self::DnsgateHttp | Self::DnsgateMinTtl | Self::Baseline
        )
    }
}
