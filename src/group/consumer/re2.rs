//! Rewrites RE2's syntax, in which clients subscribe, as the `regex` crate's.
//!
//! RE2 has `\Q...\E` and octal escapes, and takes as literal much that the crate refuses or gives a
//! meaning: `[\w-.]`, `[a&&b]`, `[[]`, `a{`, `\<`. Whatever is malformed in both is left for the crate to refuse.

/// RE2's limit on a count in braces.
const REPEAT_MAX: u32 = 1000;
/// The length of `[:^xdigit:]`, the longest named class.
const NAMED_CLASS_MAX_BYTES: usize = 11;

pub fn translate(pattern: &str) -> Result<String, &'static str> {
    let mut translator = Translator { rest: pattern, output: String::new() };
    let mut follows_repeat = false;
    while !translator.rest.is_empty() {
        let is_repeat = translator.repeat()?;
        if is_repeat && follows_repeat {
            return Err("one repetition follows another");
        }
        follows_repeat = is_repeat;
        if !is_repeat {
            translator.item();
        }
    }
    Ok(translator.output)
}

struct Translator<'a> {
    rest: &'a str,
    output: String,
}

impl<'a> Translator<'a> {
    /// Takes `length` bytes, or a few more to end on a character, or what is left.
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.ceil_char_boundary(length));
        self.rest = rest;
        taken
    }

    fn copy(&mut self, length: usize) {
        let taken = self.take(length);
        self.output.push_str(taken);
    }

    fn copy_if(&mut self, wanted: &str) -> bool {
        let is_next = self.rest.starts_with(wanted);
        if is_next {
            self.copy(wanted.len());
        }
        is_next
    }

    fn literal(&mut self, length: usize) {
        let taken = self.take(length);
        self.output.push_str(&regex::escape(taken));
    }

    /// Copies a repetition operator, and tells whether there was one.
    fn repeat(&mut self) -> Result<bool, &'static str> {
        if let Some(counts) = self.counts() {
            let mut numbers = counts.split(',').filter(|count| !count.is_empty());
            if !numbers.all(|count| count.parse().is_ok_and(|count: u32| count <= REPEAT_MAX)) {
                return Err("a repetition's count is above 1000");
            }
            self.copy(counts.len() + 2);
        } else if !["*", "+", "?"].into_iter().any(|operator| self.copy_if(operator)) {
            return Ok(false);
        }
        self.copy_if("?");
        Ok(true)
    }

    /// What is inside `{n}`, `{n,}` or `{n,m}`, if one of them is next.
    fn counts(&self) -> Option<&'a str> {
        let inside = self.rest.strip_prefix('{')?;
        let (counts, after) = inside.split_at(inside.find(|next| !matches!(next, '0'..='9' | ','))?);
        let has_minimum = counts.starts_with(|first: char| first.is_ascii_digit());
        (has_minimum && after.starts_with('}') && counts.matches(',').count() <= 1).then_some(counts)
    }

    fn item(&mut self) {
        match self.rest.as_bytes() {
            [b'\\', b'Q', ..] => {
                self.take(2);
                self.literal(self.rest.find(r"\E").unwrap_or(self.rest.len()));
                self.take(2);
            }
            [b'\\', ..] => self.escape(),
            [b'[', ..] => self.class(),
            [b'{', ..] => self.literal(1),
            _ => self.copy(1),
        }
    }

    fn escape(&mut self) {
        match self.rest.as_bytes()[1..] {
            [b'<' | b'>', ..] => {
                self.take(1);
                self.copy(1);
            }
            // A lone digit would be a back-reference, which neither has.
            [b'0', ..] | [b'1'..=b'7', b'0'..=b'7', ..] => {
                let digits = self.rest.bytes().skip(1).take(3).take_while(|digit| matches!(digit, b'0'..=b'7'));
                let (length, code) =
                    digits.fold((1, 0), |(length, code), digit| (length + 1, code * 8 + u32::from(digit - b'0')));
                self.take(length);
                self.output.push_str(&format!(r"\x{{{code:x}}}"));
            }
            [b'p' | b'P' | b'x', b'{', ..] => self.copy(self.rest.find('}').map_or(self.rest.len(), |end| end + 1)),
            [b'p' | b'P', ..] => self.copy(3),
            [b'x', ..] => self.copy(4),
            _ => self.copy(2),
        }
    }

    /// A dash makes a range only between two single characters. A bracket that comes first is a literal.
    fn class(&mut self) {
        self.copy(1);
        self.copy_if("^");
        while !self.rest.is_empty() {
            if self.class_item() && self.rest.len() > 1 && !self.rest.starts_with("-]") && self.copy_if("-") {
                self.class_item();
            }
            if self.copy_if("]") {
                return;
            }
        }
    }

    /// Tells whether it was a single character.
    fn class_item(&mut self) -> bool {
        let head = &self.rest[..self.rest.floor_char_boundary(NAMED_CLASS_MAX_BYTES)];
        if let Some(name_bytes) = head.strip_prefix("[:").and_then(|name| name.find(":]")) {
            self.copy(name_bytes + "[::]".len());
            return false;
        }
        let Some(escaped) = self.rest.strip_prefix('\\') else {
            self.literal(1);
            return true;
        };
        self.escape();
        !escaped.starts_with(['d', 'D', 's', 'S', 'w', 'W', 'p', 'P'])
    }
}
