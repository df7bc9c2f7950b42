//! Settings as DescribeConfigs reports them.

/// Where a value comes from. The number is the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ConfigSource {
    DynamicTopic = 1,
    StaticBroker = 4,
    Default = 5,
}

/// The type of a key's value. The number is the wire's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ConfigType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
    Class = 8,
    Password = 9,
}

/// One of the places that could give a key its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: String,
    pub value: Option<String>,
    pub source: ConfigSource,
}

/// One key and its effective value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    pub name: String,
    /// `None` when the key has no value, and always for a secret.
    pub value: Option<String>,
    pub source: ConfigSource,
    /// The one that wins comes first.
    pub synonyms: Vec<Synonym>,
    pub config_type: ConfigType,
    pub read_only: bool,
    pub sensitive: bool,
    pub doc: Option<&'static str>,
}
