//! The keys and JAAS modules of one mechanism, on a listener or in a client's properties.

use std::str::FromStr;
use std::sync::Arc;

use super::Mechanism;
use crate::config::environment::{JAVA_OPTIONS, java_options};
use crate::config::jaas::{self, JavaProperties, Module, Sections};
use crate::config::{Origin, Problem, Settings, table};

pub const JAAS_LINE: &str = "sasl.jaas.config";
pub const SERVER_HANDLER: &str = "sasl.server.callback.handler.class";
pub const LOGIN_HANDLER: &str = "sasl.login.callback.handler.class";
pub const PACKAGE: &str = "org.apache.kafka.common.security.";
const JAAS_FILE: &str = "ringway.sasl.jaas.file";
const MODULES: [&str; 3] = ["plain.PlainLoginModule", "scram.ScramLoginModule", "oauthbearer.OAuthBearerLoginModule"];
/// A section may hold it for a mechanism that is not enabled.
const KERBEROS_MODULE: &str = "com.sun.security.auth.module.Krb5LoginModule";

/// The keys that name classes, each with those of Apache's package whose work Ringway does itself.
const CLASSES: [(&str, &[&str]); 6] = [
    (
        SERVER_HANDLER,
        &[
            "plain.internals.PlainServerCallbackHandler",
            "scram.internals.ScramServerCallbackHandler",
            "oauthbearer.OAuthBearerValidatorCallbackHandler",
            "oauthbearer.secured.OAuthBearerValidatorCallbackHandler",
        ],
    ),
    (
        LOGIN_HANDLER,
        &["oauthbearer.OAuthBearerLoginCallbackHandler", "oauthbearer.secured.OAuthBearerLoginCallbackHandler"],
    ),
    (
        "sasl.client.callback.handler.class",
        &["authenticator.SaslClientCallbackHandler", "oauthbearer.internals.OAuthBearerSaslClientCallbackHandler"],
    ),
    ("sasl.login.class", &["authenticator.DefaultLogin", "oauthbearer.internals.OAuthBearerRefreshingLogin"]),
    (
        "sasl.oauthbearer.jwt.validator.class",
        &["oauthbearer.DefaultJwtValidator", "oauthbearer.BrokerJwtValidator", "oauthbearer.ClientJwtValidator"],
    ),
    (
        "sasl.oauthbearer.jwt.retriever.class",
        &[
            "oauthbearer.DefaultJwtRetriever",
            "oauthbearer.ClientCredentialsJwtRetriever",
            "oauthbearer.FileJwtRetriever",
        ],
    ),
];

/// The JAAS file, read once. That it cannot be read matters only to a listener that needs it.
pub struct JaasFile {
    path: String,
    sections: Result<Sections, String>,
}

impl JaasFile {
    fn read(path: String, properties: &JavaProperties<'_>) -> Self {
        Self { sections: jaas::read_file(&path, properties), path }
    }

    /// Reads the file that the settings name, or else the one that a JVM would be given.
    pub fn load(settings: &mut Settings, environment: &[(String, String)]) {
        let properties = JavaProperties::parse(java_options(environment));
        if let Some(path) = properties.jaas_path().filter(|_| !settings.is_set(JAAS_FILE)) {
            settings.insert(JAAS_FILE, path, Origin::Environment(JAVA_OPTIONS.to_owned()));
        }
        let path = settings.non_empty(JAAS_FILE).map(str::to_owned);
        settings.jaas_file = path.map(|path| Arc::new(Self::read(path, &properties)));
    }
}

enum Keys<'a> {
    Listener { settings: &'a Settings, name: &'a str },
    Client { lookup: &'a dyn Fn(&str) -> Option<String>, java_options: &'a str },
}

pub struct Scope<'a> {
    keys: Keys<'a>,
    pub mechanism: Mechanism,
}

impl<'a> Scope<'a> {
    pub fn of_listener(settings: &'a Settings, name: &'a str, mechanism: Mechanism) -> Self {
        Self { keys: Keys::Listener { settings, name }, mechanism }
    }

    pub fn of_client(lookup: &'a dyn Fn(&str) -> Option<String>, java_options: &'a str, mechanism: Mechanism) -> Self {
        Self { keys: Keys::Client { lookup, java_options }, mechanism }
    }

    /// The longest name that `key` can have here.
    pub fn own_name(&self, key: &str) -> String {
        match self.keys {
            Keys::Listener { name, .. } => format!("listener.name.{name}.{}.{key}", self.mechanism).to_lowercase(),
            Keys::Client { .. } => key.to_owned(),
        }
    }

    /// An empty value counts as none.
    pub fn text(&self, key: &str) -> Option<String> {
        let text = match self.keys {
            Keys::Listener { settings, .. } if key == JAAS_LINE => settings.own(&self.own_name(key)).map(str::to_owned),
            Keys::Listener { settings, name } => {
                settings.listener_text(name, Some(self.mechanism.name()), key).map(str::to_owned)
            }
            Keys::Client { lookup, .. } => {
                lookup(key).or_else(|| table::find(table::Scope::Broker, key)?.default.map(str::to_owned))
            }
        };
        text.filter(|text| !text.is_empty())
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>, Problem> {
        let parse = |text: String| text.trim().parse().map_err(|_| self.problem(key, "is not a number in its range"));
        self.text(key).map(parse).transpose()
    }

    /// A problem that does not quote the value. `cause` is worded to follow the key.
    pub fn problem(&self, key: &str, cause: &str) -> Problem {
        let (name, origin) = match self.keys {
            Keys::Listener { settings, name } => {
                let set = settings.listener_key(name, Some(self.mechanism.name()), key);
                let name = if key != JAAS_LINE && settings.is_set(&set) { set } else { self.own_name(key) };
                let origin = settings.origin(&name).clone();
                (name, origin)
            }
            Keys::Client { .. } => (key.to_owned(), Origin::Default),
        };
        Problem::new(&name, &origin, format!("{name} {cause}"))
    }

    /// Refuses a plug-in, because a node that ignored it would admit others than it was meant to.
    pub fn check_classes(&self) -> Result<(), Problem> {
        let is_used = |key: &str| self.mechanism == Mechanism::OAuthBearer || !key.contains("oauthbearer");
        for (key, known) in CLASSES.into_iter().filter(|(key, _)| is_used(key)) {
            if let Some(class) = self.text(key).filter(|class| !is_among(class, known)) {
                let problem = self.problem(key, &format!("names the Java class {class:.200}, which Ringway lacks"));
                return Err(problem.hint("remove it: docs/sasl.md lists what Ringway checks by itself"));
            }
        }
        Ok(())
    }

    /// The mechanism's login modules: that of its JAAS line, or else those in its section of the JAAS file.
    pub fn modules(&self) -> Result<Vec<Module>, Problem> {
        let foreign = |class: &str| format!("names the login module {class:.200}, which Ringway lacks");
        let way_out = |problem: Problem| problem.hint(format!("use {PACKAGE}{}", self.module_class()));
        if let Some(line) = self.text(JAAS_LINE) {
            let unreadable = |error: jaas::SyntaxError| format!("is not a JAAS line: {}", error.cause);
            let modules = jaas::parse_line(&line).map_err(|error| self.problem(JAAS_LINE, &unreadable(error)))?;
            return match &modules[..] {
                [only] if is_among(&only.class, &MODULES) => Ok(modules),
                [only] => Err(way_out(self.problem(JAAS_LINE, &foreign(&only.class)))),
                _ => Err(self.problem(JAAS_LINE, "must hold exactly one login module")),
            };
        }
        let (file, names, origin) = match self.keys {
            Keys::Listener { settings, name } => {
                let names = vec![format!("{}.KafkaServer", name.to_lowercase()), "KafkaServer".to_owned()];
                (settings.jaas_file.clone(), names, settings.origin(JAAS_FILE).clone())
            }
            Keys::Client { java_options, .. } => {
                let properties = JavaProperties::parse(java_options);
                let file = properties.jaas_path().map(|path| Arc::new(JaasFile::read(path, &properties)));
                (file, vec!["KafkaClient".to_owned()], Origin::Environment(JAVA_OPTIONS.to_owned()))
            }
        };
        let Some(file) = file else { return Ok(Vec::new()) };
        let problem = |cause: &str| Problem::new(JAAS_FILE, &origin, format!("the JAAS file {} {cause}", file.path));
        let sections = file.sections.as_ref().map_err(|cause| problem(cause))?;
        let section = names.iter().find_map(|name| sections.get(name)).map_or(&[][..], Vec::as_slice);
        let own: Vec<_> = section.iter().filter(|it| is_among(&it.class, &[self.module_class()])).cloned().collect();
        let is_unused = |class: &str| is_among(class, &MODULES) || class == KERBEROS_MODULE && !own.is_empty();
        match section.iter().find(|module| !is_unused(&module.class)) {
            Some(module) => Err(way_out(problem(&foreign(&module.class)))),
            None => Ok(own),
        }
    }

    /// As [`modules`](Self::modules), for a mechanism that cannot do without one.
    pub fn required_modules(&self) -> Result<Vec<Module>, Problem> {
        let mut modules = self.modules()?;
        let class = self.module_class();
        modules.retain(|module| is_among(&module.class, &[class]));
        if modules.is_empty() {
            let cause = format!("has no {PACKAGE}{class}, nor has the KafkaServer section of a JAAS file");
            let example = format!("{PACKAGE}{class} required user_alice=\"...\";");
            return Err(self.problem(JAAS_LINE, &cause).suggest(&self.own_name(JAAS_LINE), &example));
        }
        Ok(modules)
    }

    /// Without Apache's package.
    pub fn module_class(&self) -> &'static str {
        match self.mechanism {
            Mechanism::Plain => MODULES[0],
            Mechanism::Scram(_) => MODULES[1],
            Mechanism::OAuthBearer => MODULES[2],
        }
    }
}

fn is_among(class: &str, known: &[&str]) -> bool {
    class.strip_prefix(PACKAGE).is_some_and(|class| known.contains(&class))
}
