//! Java's JAAS syntax: the line of a `sasl.jaas.config`, and the file of named sections that a JVM is given.
//!
//! No error quotes an option's name or value. After a stray quote, either may be part of a password.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use super::Secret;

/// The Java property that names the file.
const FILE_PROPERTY: &str = "java.security.auth.login.config";
const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

/// `<class> <flag> <name>=<value> ...;`
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Module {
    pub class: String,
    pub options: BTreeMap<String, Secret>,
}

/// The modules of each section of a file.
pub(super) type Sections = BTreeMap<String, Vec<Module>>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub(super) struct SyntaxError {
    pub line: usize,
    pub cause: &'static str,
}

/// The `-Dname=value` options of a JVM's command line, as in `KAFKA_OPTS`.
#[derive(Default)]
pub(super) struct JavaProperties<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> JavaProperties<'a> {
    pub fn parse(options: &'a str) -> Self {
        let unquoted = |text: &'a str| text.trim_matches(['"', '\'']);
        let pairs = options.split_whitespace().filter_map(|word| unquoted(word).strip_prefix("-D")?.split_once('='));
        Self(pairs.map(|(name, value)| (name, unquoted(value))).collect())
    }

    /// The path of the JAAS file. Java also takes a second `=` before it, and a `file:` URL.
    pub fn jaas_path(&self) -> Option<String> {
        let place = self.0.get(FILE_PROPERTY)?.trim_start_matches('=');
        Some(super::sasl::file_url_path(place).unwrap_or_else(|| place.to_owned()))
    }

    /// Replaces each `${name}`, as Java does in a file but not in a line. `None` if a name has no value.
    fn expand(&self, value: &str) -> Option<String> {
        let (mut expanded, mut rest) = (String::new(), value);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((name, after)) = after.split_once('}').filter(|_| !after.starts_with('{'))
        {
            expanded += before;
            expanded += if name == "/" { "/" } else { self.0.get(name)? };
            rest = after;
        }
        Some(expanded + rest)
    }
}

/// The modules of a `sasl.jaas.config`.
pub(super) fn parse_line(text: &str) -> Result<Vec<Module>, SyntaxError> {
    let (mut parser, mut modules) = (Parser::new(text, None), Vec::new());
    while let Some(token) = parser.next()? {
        modules.push(parser.module(token)?);
    }
    Ok(modules)
}

/// The error follows the path in a sentence.
pub(super) fn read_file(path: &str, properties: &JavaProperties<'_>) -> Result<Sections, String> {
    parse_file(&super::file::read_text(path.as_ref())?, properties)
        .map_err(|error| format!("is not a JAAS file: {error}"))
}

fn parse_file(text: &str, properties: &JavaProperties<'_>) -> Result<Sections, SyntaxError> {
    let (mut parser, mut sections) = (Parser::new(text, Some(properties)), Sections::new());
    while let Some(token) = parser.next()? {
        let (Token::Text(name), Some(Token::Sign('{'))) = (token, parser.next()?) else {
            return Err(parser.error("a section begins with its name and {, as in KafkaServer {"));
        };
        if sections.contains_key(&name) {
            return Err(parser.error("an earlier section has the same name"));
        }
        let mut modules = Vec::new();
        loop {
            match parser.next()? {
                Some(Token::Sign('}')) => break,
                Some(token) => modules.push(parser.module(token)?),
                None => return Err(parser.error("the last section is not closed with };")),
            }
        }
        let unended = parser.error("the } of a section must be followed by ;");
        if parser.next()? != Some(Token::Sign(';')) {
            return Err(unended);
        }
        sections.insert(name, modules);
    }
    Ok(sections)
}

#[derive(PartialEq)]
enum Token {
    /// A word, or what stood between quotes.
    Text(String),
    Sign(char),
}

struct Parser<'a> {
    rest: Peekable<Chars<'a>>,
    line: usize,
    properties: Option<&'a JavaProperties<'a>>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, properties: Option<&'a JavaProperties<'a>>) -> Self {
        Self { rest: text.chars().peekable(), line: 1, properties }
    }

    fn error(&self, cause: &'static str) -> SyntaxError {
        SyntaxError { line: self.line, cause }
    }

    fn module(&mut self, first: Token) -> Result<Module, SyntaxError> {
        let is_flag = |flag: &str| FLAGS.iter().any(|known| known.eq_ignore_ascii_case(flag));
        let class = match (first, self.next()?) {
            (Token::Text(class), Some(Token::Text(flag))) if is_flag(&flag) => class,
            _ => return Err(self.error("a login module begins with its class and the word required, and has one ;")),
        };
        let mut options = BTreeMap::new();
        loop {
            let name = match self.next()? {
                Some(Token::Sign(';')) => return Ok(Module { class, options }),
                Some(Token::Text(name)) => name,
                None | Some(Token::Sign('}')) => return Err(self.error("a login module must end with ;")),
                Some(Token::Sign('#')) => return Err(self.error("a comment begins with //, not with #")),
                Some(Token::Sign(_)) => return Err(self.error(NOT_AN_OPTION)),
            };
            let (Some(Token::Sign('=')), Some(Token::Text(value))) = (self.next()?, self.next()?) else {
                return Err(self.error(NOT_AN_OPTION));
            };
            let value = match self.properties {
                Some(properties) => properties.expand(&value),
                None => Some(value),
            };
            let unknown = || self.error("a value holds a ${name} for which KAFKA_OPTS has no -Dname=value");
            options.insert(name, Secret::new(value.ok_or_else(unknown)?));
        }
    }

    fn take(&mut self) -> Option<char> {
        let taken = self.rest.next()?;
        self.line += usize::from(taken == '\n' || taken == '\r' && self.rest.peek() != Some(&'\n'));
        Some(taken)
    }

    fn next(&mut self) -> Result<Option<Token>, SyntaxError> {
        let is_in_word = |each: &char| each.is_alphanumeric() || "._-$*".contains(*each);
        while let Some(first) = self.take() {
            match first {
                '/' if self.rest.next_if_eq(&'*').is_some() => self.skip_block_comment()?,
                '/' if self.rest.peek() == Some(&'/') => while self.rest.next_if(|it| !is_line_end(*it)).is_some() {},
                '"' | '\'' => return self.quoted(first).map(|text| Some(Token::Text(text))),
                '“' | '”' | '‘' | '’' => {
                    return Err(self.error("it has a curly quote, where a plain \" belongs"));
                }
                _ if first.is_whitespace() => {}
                _ if is_in_word(&first) => {
                    let rest = std::iter::from_fn(|| self.rest.next_if(is_in_word));
                    return Ok(Some(Token::Text([first].into_iter().chain(rest).collect())));
                }
                _ => return Ok(Some(Token::Sign(first))),
            }
        }
        Ok(None)
    }

    fn skip_block_comment(&mut self) -> Result<(), SyntaxError> {
        let unclosed = self.error("a /* comment is not closed");
        while let Some(taken) = self.take() {
            if taken == '*' && self.rest.next_if_eq(&'/').is_some() {
                return Ok(());
            }
        }
        Err(unclosed)
    }

    fn quoted(&mut self, quote: char) -> Result<String, SyntaxError> {
        let (mut text, unclosed) = (String::new(), self.error("a quote is not closed on its line"));
        loop {
            match self.take().filter(|taken| !is_line_end(*taken)) {
                Some(taken) if taken == quote => return Ok(text),
                Some('\\') => text.extend(self.escaped()),
                Some(taken) => text.push(taken),
                None => return Err(unclosed),
            }
        }
    }

    /// What follows a backslash: one of C's letters, an octal byte, or any other character for itself.
    fn escaped(&mut self) -> Option<char> {
        let first = self.take()?;
        let Some(mut code) = first.to_digit(8) else {
            let letter = "abfnrtv".find(first).map(|index| b"\x07\x08\x0c\n\r\t\x0b"[index].into());
            return letter.or(Some(first));
        };
        for _ in 0..if code <= 3 { 2 } else { 1 } {
            let Some(digit) = self.rest.next_if(|digit| digit.is_digit(8)) else { break };
            code = code * 8 + digit.to_digit(8)?;
        }
        char::from_u32(code)
    }
}

const NOT_AN_OPTION: &str = "an option is written name=\"value\", with quotes around what is not a plain word";

fn is_line_end(character: char) -> bool {
    matches!(character, '\n' | '\r')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn options(module: &Module) -> Vec<(&str, &str)> {
        module.options.iter().map(|(name, value)| (name.as_str(), value.reveal())).collect()
    }

    #[test]
    fn quotes_escapes_and_comments_are_read_as_java_reads_them() {
        let line = r#"a.B$C REQUIRED /* x=y; */ a = word-1.2 b='say "//"' "c@d"="\"\\\t\101\477\q${x}"; // e=f"#;
        let [module] = &parse_line(line).unwrap()[..] else { panic!("one module") };
        assert_eq!(module.class, "a.B$C");
        assert_eq!(options(module), [("a", "word-1.2"), ("b", "say \"//\""), ("c@d", "\"\\\tA'7q${x}")]);
    }

    #[test]
    fn a_file_has_sections_and_takes_values_from_the_jvms_options() {
        let properties = JavaProperties::parse("-Xmx1G -Dword=sesame -Djava.security.auth.login.config==file:/a%20b");
        assert_eq!(properties.jaas_path().as_deref(), Some("/a b"));
        let text = "// users\r\nsasl_ssl.KafkaServer {\r a.B required\n x=\"open ${word}${\";\n c.D optional;\n};E{};";
        let sections = parse_file(text, &properties).unwrap();
        assert_eq!(sections.keys().collect::<Vec<_>>(), ["E", "sasl_ssl.KafkaServer"]);
        assert_eq!(options(&sections["sasl_ssl.KafkaServer"][0]), [("x", "open sesame${")]);
        assert_eq!(sections["sasl_ssl.KafkaServer"][1].class, "c.D");
    }

    #[test]
    fn an_error_gives_the_line_and_the_cause_but_no_secret() {
        for (text, line, words) in [
            ("A {\n a.B required\n p=\"hunter2\"\n};", 4, "must end with ;"),
            ("A {\n a.B required\n p=\"hunter2;\n};", 3, "not closed"),
            ("A {\n a.B required p=\"x\";\n q=\"hunter2\";\n};", 3, "has one ;"),
            ("A {\n a.B required p=“hunter2”;\n};", 2, "curly"),
            ("A {\n a.B required p=hunter2/x;\n};", 2, "with quotes"),
            ("A {\n a.B required\n # p=hunter2\n;};", 3, "not with #"),
            ("A {\n a.B required p=\"${hunter2}\";\n};", 2, "KAFKA_OPTS"),
            ("A {\n}\nB {};", 2, "followed by ;"),
            ("A {};\nA {};", 2, "same name"),
            ("a.B required p=hunter2;", 1, "KafkaServer {"),
        ] {
            let error = parse_file(text, &JavaProperties::default()).unwrap_err();
            assert!(error.line == line && error.cause.contains(words), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_text_panics_the_parser(text in r#"(A \{|a\.B required|\};|[ ="'\\/*;$\{\}0-9é\n\r]|x="){0,30}"#) {
            let _ = (parse_line(&text), parse_file(&text, &JavaProperties::default()));
        }
    }
}
