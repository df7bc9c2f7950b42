//! Turns the listener keys into the addresses to bind and to advertise.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::cluster::{BOOTSTRAP_SERVERS, VOTERS, has_role};
use super::table::{self, Scope};
use super::{Listener, Problem, Problems, Settings, TlsConfig};

const LISTENERS: &str = "listeners";
const ADVERTISED: &str = "advertised.listeners";
const PROTOCOL_MAP: &str = "listener.security.protocol.map";
const CONTROLLER_NAMES: &str = "controller.listener.names";
const INTER_BROKER_NAME: &str = "inter.broker.listener.name";
const INTER_BROKER_PROTOCOL: &str = "security.inter.broker.protocol";
const PRINCIPAL_BUILDER: &str = "principal.builder.class";
const PROTOCOLS: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];

/// What wraps the requests of a listener, or of a client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SecurityProtocol {
    #[default]
    Plaintext,
    Ssl,
    SaslPlaintext,
    SaslSsl,
}

impl SecurityProtocol {
    /// In any letter case.
    pub fn parse(name: &str) -> Option<Self> {
        let all = [Self::Plaintext, Self::Ssl, Self::SaslPlaintext, Self::SaslSsl];
        all.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        PROTOCOLS[self as usize]
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

/// One `NAME://host:port`.
struct Endpoint {
    name: String,
    host: String,
    port: u16,
}

impl Endpoint {
    fn parse(text: &str) -> Option<Self> {
        let (name, address) = text.split_once("://")?;
        let (host, port) = parse_address(address)?;
        let is_name = !name.is_empty() && name.chars().all(|each| each.is_ascii_alphanumeric() || "_-.".contains(each));
        is_name.then(|| Self { name: name.to_ascii_uppercase(), host: host.to_owned(), port })
    }

    fn is_wildcard(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified())
    }

    /// As on Apache, two listeners may share a port only as an IPv4 and an IPv6 address.
    fn clashes_with(&self, other: &Self) -> bool {
        let families =
            [self, other].map(|endpoint| endpoint.host.parse::<IpAddr>().ok().map(|address| address.is_ipv4()));
        self.port != 0 && self.port == other.port && !matches!(families, [Some(one), Some(two)] if one != two)
    }
}

/// Splits `host:port`. The host may be empty, and an IPv6 address loses its brackets.
pub(super) fn parse_address(text: &str) -> Option<(&str, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    let host = host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(host);
    let is_host = host.chars().all(|each| each.is_ascii_alphanumeric() || "-%._:".contains(each));
    Some((host, port.parse().ok()?)).filter(|_| is_host)
}

/// The node's listeners. `None` when their keys cannot be read; other errors only join `problems`.
pub(super) fn resolve(settings: &Settings, host_name: &str, problems: &mut Problems) -> Option<Vec<Listener>> {
    let bound = problems.keep(endpoints(settings, LISTENERS));
    let advertised = problems.keep(endpoints(settings, ADVERTISED));
    let protocols = problems.keep(protocols(settings));
    let (bound, advertised, protocols) = (bound?, advertised?, protocols?);

    let mut listeners = Vec::new();
    for (index, endpoint) in bound.iter().enumerate() {
        if bound[..index].iter().any(|earlier| earlier.clashes_with(endpoint)) {
            let problem = settings.problem(LISTENERS, &format!("uses port {} twice", endpoint.port));
            problems.errors.push(problem.hint("give each listener a port of its own"));
        }
        let is_controller = settings.list(CONTROLLER_NAMES).any(|name| name.eq_ignore_ascii_case(&endpoint.name));
        let protocol = problems.keep(protocol_of(settings, &protocols, &endpoint.name, is_controller));

        let own_entry = advertised.iter().find(|entry| entry.name == endpoint.name);
        let told = own_entry.unwrap_or(endpoint);
        if told.is_wildcard() && (own_entry.is_some() || !is_controller) {
            let key = if own_entry.is_some() { ADVERTISED } else { LISTENERS };
            let cause =
                format!("would send clients to {}, so {ADVERTISED} must name an address they can reach", told.host);
            let reachable = format!("{}://{host_name}:{}", told.name, told.port);
            problems.errors.push(settings.problem(key, &cause).suggest(ADVERTISED, &reachable));
        }
        listeners.push(Listener {
            name: endpoint.name.clone(),
            host: endpoint.host.clone(),
            port: endpoint.port,
            advertised_host: if told.host.is_empty() || told.is_wildcard() { host_name } else { &told.host }.to_owned(),
            advertised_port: told.port,
            is_controller,
            protocol: protocol.unwrap_or_default(),
        });
    }
    check_names(settings, &listeners, &advertised, problems);
    Some(listeners)
}

/// The listener that other brokers use. With neither of its keys, it is `PLAINTEXT`, or else the first for clients.
pub(super) fn inter_broker_name(settings: &Settings, listeners: &[Listener]) -> String {
    let for_clients = || listeners.iter().filter(|listener| !listener.is_controller).map(|listener| &*listener.name);
    let usual = for_clients().find(|name| *name == "PLAINTEXT").or(for_clients().next());
    let by_protocol = settings.text(INTER_BROKER_PROTOCOL).filter(|_| settings.is_set(INTER_BROKER_PROTOCOL));
    settings.non_empty(INTER_BROKER_NAME).or(by_protocol).or(usual).unwrap_or_default().to_ascii_uppercase()
}

/// The protocol with which controllers are dialled, and the TLS settings of each listener that is bound or dialled.
pub(super) fn secure(
    settings: &Settings,
    listeners: &[Listener],
    problems: &mut Problems,
) -> Option<(SecurityProtocol, BTreeMap<String, TlsConfig>)> {
    let controller = settings.list(CONTROLLER_NAMES).next().unwrap_or_default().to_ascii_uppercase();
    let mut used: BTreeMap<_, _> = listeners.iter().map(|it| (it.name.clone(), (it.protocol, true))).collect();
    if !used.contains_key(&controller) && !has_role(settings, "controller") {
        let protocol = match protocol_of(settings, &protocols(settings).ok()?, &controller, true) {
            Err(_) if listeners.iter().all(|it| it.protocol == SecurityProtocol::Plaintext) => Default::default(),
            found => problems.keep(found)?,
        };
        used.insert(controller.clone(), (protocol, false));
    }
    let (inter_broker, mut tls) = (inter_broker_name(settings, listeners), BTreeMap::new());
    for (name, &(protocol, is_bound)) in &used {
        problems.keep(check_principal_builder(settings, name))?;
        if protocol.has_tls() {
            let is_dialed = *name == controller || *name == inter_broker;
            let config = TlsConfig::for_listener(settings, (name, protocol), is_bound, is_dialed);
            tls.insert(name.clone(), problems.keep(config)?);
        }
    }
    Some((used.get(&controller).map(|(protocol, _)| *protocol).unwrap_or_default(), tls))
}

fn check_principal_builder(settings: &Settings, listener: &str) -> Result<(), Problem> {
    let key = settings.listener_key(listener, None, PRINCIPAL_BUILDER);
    if settings
        .non_empty(&key)
        .is_none_or(|class| Some(class) == table::known(Scope::Broker, PRINCIPAL_BUILDER).default)
    {
        return Ok(());
    }
    let problem = settings.problem(&key, "is a Java plug-in that Ringway cannot load");
    Err(problem.hint("remove it, and name certificates with ssl.principal.mapping.rules"))
}

fn endpoints(settings: &Settings, key: &str) -> Result<Vec<Endpoint>, Problem> {
    let mut endpoints: Vec<Endpoint> = Vec::new();
    for item in settings.list(key) {
        let Some(endpoint) = Endpoint::parse(item) else {
            let example = if parse_address(item).is_some() { item } else { "localhost:9092" };
            let problem = settings.problem(key, "is not a list of NAME://host:port, with ports up to 65535");
            return Err(problem.suggest(key, &format!("PLAINTEXT://{example}")));
        };
        if endpoints.iter().any(|earlier| earlier.name == endpoint.name) {
            let problem = settings.problem(key, &format!("uses the name {} twice", endpoint.name));
            return Err(problem.hint(format!("give each listener a name of its own, and add it to {PROTOCOL_MAP}")));
        }
        endpoints.push(endpoint);
    }
    Ok(endpoints)
}

/// Each listener name with its protocol. The name is in upper case.
fn protocols(settings: &Settings) -> Result<Vec<(String, SecurityProtocol)>, Problem> {
    let pair = |item: &str| {
        let (name, protocol) = item.split_once(':')?;
        Some((name.trim().to_ascii_uppercase(), SecurityProtocol::parse(protocol.trim())?))
    };
    settings.list(PROTOCOL_MAP).map(pair).collect::<Option<_>>().ok_or_else(|| {
        let cause = format!("is not a list of NAME:PROTOCOL, where a protocol is {}", PROTOCOLS.join(" or "));
        settings.problem(PROTOCOL_MAP, &cause).suggest(PROTOCOL_MAP, "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT")
    })
}

fn protocol_of(
    settings: &Settings,
    protocols: &[(String, SecurityProtocol)],
    name: &str,
    is_controller: bool,
) -> Result<SecurityProtocol, Problem> {
    // As on Apache, a controller is not taken to be in the clear beside listeners that are secured.
    let is_secured = |item: &str| Endpoint::parse(item).is_some_and(|it| PROTOCOLS[1..].contains(&it.name.as_str()));
    let may_assume = is_controller && !settings.is_set(PROTOCOL_MAP) && !settings.list(LISTENERS).any(is_secured);
    match protocols.iter().rfind(|(mapped, _)| mapped == name) {
        Some((_, protocol)) => Ok(*protocol),
        None if may_assume => Ok(SecurityProtocol::Plaintext),
        None => {
            let key = if is_controller && !has_role(settings, "controller") { CONTROLLER_NAMES } else { LISTENERS };
            let problem = settings.problem(key, &format!("names {name}, which has no protocol in {PROTOCOL_MAP}"));
            Err(problem.hint(format!("add {name}:PLAINTEXT to {PROTOCOL_MAP}")))
        }
    }
}

/// Checks that the keys which refer to listeners by name agree with `listeners`.
fn check_names(settings: &Settings, listeners: &[Listener], advertised: &[Endpoint], problems: &mut Problems) {
    let find = |name: &str| listeners.iter().find(|listener| listener.name.eq_ignore_ascii_case(name));
    let mut require = |key: &str, name: &str| {
        if find(name).is_none() {
            let problem = settings.problem(key, &format!("names {name}, which is not in {LISTENERS}"));
            problems
                .errors
                .push(problem.hint(format!("add {name}://host:port to {LISTENERS}, or remove the name here")));
        }
    };
    advertised.iter().for_each(|endpoint| require(ADVERTISED, &endpoint.name));
    if settings.is_set(CONTROLLER_NAMES) && settings.is_set(LISTENERS) && has_role(settings, "controller") {
        settings.list(CONTROLLER_NAMES).for_each(|name| require(CONTROLLER_NAMES, name));
    }
    let is_given =
        |key: &&str| settings.is_set(key) && settings.non_empty(key).is_some() && has_role(settings, "broker");
    let given: Vec<_> = [INTER_BROKER_NAME, INTER_BROKER_PROTOCOL].into_iter().filter(is_given).collect();
    if let Some(&key) = given.first() {
        let name = &inter_broker_name(settings, listeners);
        require(key, name);
        if given.len() > 1 {
            let problem = settings.problem(INTER_BROKER_PROTOCOL, &format!("cannot be set beside {INTER_BROKER_NAME}"));
            problems.errors.push(problem.hint("remove it: the named listener has a protocol of its own"));
        } else if key == INTER_BROKER_PROTOCOL && find(name).is_some_and(|listener| listener.protocol.name() != name) {
            let cause = format!("names a listener to which {PROTOCOL_MAP} gives another protocol");
            problems.errors.push(settings.problem(key, &cause).suggest(INTER_BROKER_NAME, name));
        }
        if find(name).is_some_and(|listener| listener.is_controller) {
            let problem = settings.problem(key, &format!("is also in {CONTROLLER_NAMES}"));
            problems.errors.push(problem.hint("name a listener for clients"));
        }
    }
    problems.keep(check_roles(settings, listeners));
}

/// Checks that the node has the listeners that `process.roles` calls for, and no others.
fn check_roles(settings: &Settings, listeners: &[Listener]) -> Result<(), Problem> {
    let has = |is_controller| listeners.iter().any(|listener| listener.is_controller == is_controller);
    let (is_broker, is_controller) = (has_role(settings, "broker"), has_role(settings, "controller"));
    let is_dialed = !is_broker || settings.list(VOTERS).count() > 1 || settings.non_empty(BOOTSTRAP_SERVERS).is_some();
    let (cause, hint) = if is_broker && !has(false) {
        ("has no listener for clients", format!("add PLAINTEXT://localhost:9092 to {LISTENERS}"))
    } else if is_controller && is_dialed && !has(true) {
        ("has no listener for other nodes to reach this controller", format!("add CONTROLLER://:9093 to {LISTENERS}"))
    } else if is_controller && !is_broker && has(false) {
        (
            "has a listener for clients, but this node is only a controller",
            format!("keep only those in {CONTROLLER_NAMES}"),
        )
    } else if is_broker && !is_controller && has(true) {
        ("has a controller's listener, but this node is only a broker", format!("remove those in {CONTROLLER_NAMES}"))
    } else {
        return Ok(());
    };
    Err(settings.problem(LISTENERS, cause).hint(hint))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{BrokerConfig, Sources};

    #[test]
    fn an_empty_host_binds_everything_and_advertises_the_host_name() {
        let overrides = vec![
            "listeners=inside://[::1]:0,outside://:9094,CONTROLLER://0.0.0.0:0".to_owned(),
            "advertised.listeners=OUTSIDE://:19094".to_owned(),
            format!("{PROTOCOL_MAP}=inside:plaintext, outside:PLAINTEXT,controller:PLAINTEXT,unused:SSL"),
        ];
        let loaded = Sources { overrides, host_name: "box".to_owned(), ..Sources::default() }.load().unwrap();
        let summary = |each: &Listener| {
            let Listener { name, host, port, advertised_host, advertised_port, is_controller, .. } = each;
            format!("{name} {host} {port} {advertised_host} {advertised_port} {is_controller}")
        };
        assert_eq!(
            loaded.config.listeners.iter().map(summary).collect::<Vec<_>>(),
            ["INSIDE ::1 0 ::1 0 false", "OUTSIDE  9094 box 19094 false", "CONTROLLER 0.0.0.0 0 box 0 true"]
        );
    }

    #[test]
    fn an_ipv4_and_an_ipv6_listener_may_share_a_port() {
        let pairs = [(LISTENERS, "A://127.0.0.1:9092,B://[::1]:9092"), (PROTOCOL_MAP, "A:PLAINTEXT,B:PLAINTEXT")];
        assert_eq!(BrokerConfig::from_pairs(&pairs).unwrap().listeners.len(), 2);
    }

    #[test]
    fn the_inter_broker_protocol_names_a_listener_but_not_beside_a_name() {
        let mut pairs = vec![(LISTENERS, "PLAINTEXT://:1,SSL://:2"), (INTER_BROKER_PROTOCOL, "SSL")];
        let config = BrokerConfig::from_pairs(&pairs).unwrap();
        assert_eq!((config.replication.listener.as_str(), config.tls["SSL"].dials), ("SSL", true));
        pairs.push((INTER_BROKER_NAME, "SSL"));
        assert_eq!(BrokerConfig::from_pairs(&pairs).unwrap_err().errors[0].key, INTER_BROKER_PROTOCOL);
    }

    #[test]
    fn a_broker_dials_controllers_by_a_listener_that_it_does_not_bind() {
        let map = (PROTOCOL_MAP, "PLAINTEXT:PLAINTEXT,CONTROLLER:SSL");
        let config = BrokerConfig::from_pairs(&[("process.roles", "broker"), (VOTERS, "9@a:1"), map]).unwrap();
        let tls = &config.tls["CONTROLLER"];
        assert_eq!((config.controller_protocol, tls.accepts, tls.dials), (SecurityProtocol::Ssl, false, true));
    }

    #[test]
    fn a_listener_that_cannot_work_is_refused_with_its_cause() {
        for (key, value, cause) in [
            (LISTENERS, "localhost:9092", "try: --set listeners=PLAINTEXT://localhost:9092"),
            (LISTENERS, "PLAINTEXT://:65536", "up to 65535"),
            (LISTENERS, "PLAINTEXT://:1,plaintext://:2", "name PLAINTEXT twice"),
            (LISTENERS, "PLAINTEXT://:1,CONTROLLER://:1", "port 1 twice"),
            (LISTENERS, "PLAINTEXT://0.0.0.0:9092", "advertised.listeners must name"),
            (LISTENERS, "INSIDE://:9092", "add INSIDE:PLAINTEXT"),
            (LISTENERS, "CONTROLLER://:9093", "no listener for clients"),
            (PROTOCOL_MAP, "PLAINTEXT:TLS", "NAME:PROTOCOL"),
            (ADVERTISED, "PLAINTEXT://0.0.0.0:9092", "they can reach"),
            (ADVERTISED, "OUTSIDE://example.com:9092", "not in listeners"),
            (INTER_BROKER_NAME, "INSIDE", "not in listeners"),
            (INTER_BROKER_PROTOCOL, "SSL", "not in listeners"),
            (LISTENERS, "SSL://:9092,CONTROLLER://:9093", "CONTROLLER, which has no protocol"),
            (PRINCIPAL_BUILDER, "com.example.Builder", "Java plug-in"),
            ("listener.name.plaintext.principal.builder.class", "com.example.Builder", "Java plug-in"),
        ] {
            let report = BrokerConfig::from_pairs(&[(key, value)]).unwrap_err().to_string();
            assert!(report.contains(key) && report.contains(cause), "{report}");
        }
    }
}
