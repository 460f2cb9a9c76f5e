//! Reads and sets a [`Config`]'s settings by their keys.

use collscope_sampling::library_key;

use crate::config::Config;
use crate::error::{ConfigError, Origin, suggestion};
use crate::settings::{LIBRARY_SETTINGS, SETTINGS, Setting, Value};

/// A setting's value and where it came from.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Value,
    pub origin: Origin,
}

impl Config {
    /// Sets a key, such as `timeout` or `library.mccl.sampling_weight`, from text.
    ///
    /// # Errors
    /// The key is unknown or the value is bad. Nothing has changed then.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ConfigError> {
        match nearest_key(key) {
            Some(near) => Err(ConfigError(format!("unknown key {key:?}; the nearest is {near}"))),
            None => self.assign(key, value, Origin::Code),
        }
    }

    /// As [`set`](Self::set), unless a variable or the file has set the key. A bad one is ignored.
    #[doc(hidden)]
    pub fn set_default(&mut self, key: &str, value: &str) {
        let known = match split_key(key) {
            (Some(library), name) => format!("library.{library}.{name}"),
            (None, name) => name,
        };
        if matches!(self.origin(&known), Origin::Default | Origin::Code) {
            let _ = self.set(key, value);
        }
    }

    /// Reads the fields of free text as [`set`](Self::set) would. A bad one is a warning, and unset.
    #[doc(hidden)]
    pub fn check_fields(&mut self) {
        let fields = [
            ("allreduce_algo", self.allreduce_algo.take()),
            ("allgather_algo", self.allgather_algo.take()),
            ("dump_file", self.dump_file.take()),
        ];
        for (key, text) in fields {
            let error = text.and_then(|text| self.assign(key, &text, self.origin(key)).err());
            self.warnings.extend(error.map(|error| format!("{error}; ignored")));
        }
    }

    /// Every key, then what libraries set for themselves.
    #[doc(hidden)]
    pub fn entries(&self) -> Vec<Entry> {
        let general = SETTINGS.iter().map(|setting| (setting.key.to_owned(), (setting.get)(self)));
        let own = self.libraries.iter().flat_map(|(name, library)| {
            let entry =
                move |s: &Setting<_>| (format!("library.{name}.{}", s.key), (s.get)(library));
            LIBRARY_SETTINGS.iter().map(entry).filter(|(_, value)| *value != Value::Unset)
        });
        let entry = |(key, value): (String, _)| Entry { origin: self.origin(&key), key, value };
        general.chain(own).map(entry).collect()
    }

    /// Sets a key, if it is known. An empty value sets nothing.
    pub(crate) fn assign(&mut self, key: &str, raw: &str, from: Origin) -> Result<(), ConfigError> {
        let bad = |reason: String| ConfigError::value(&from, key, raw, &reason);
        let value = unquoted(raw).map_err(bad)?;
        if value.is_empty() {
            return Ok(());
        }
        let (library, name) = split_key(key);
        if let Some(library) = library {
            let Some(setting) = find(LIBRARY_SETTINGS, &name) else { return Ok(()) };
            let mut own = self.libraries.get(&library).cloned().unwrap_or_default();
            (setting.set)(&mut own, value).map_err(bad)?;
            self.origins.insert(format!("library.{library}.{name}"), from);
            self.libraries.insert(library, own);
        } else if let Some(setting) = find(SETTINGS, &name) {
            (setting.set)(self, value).map_err(bad)?;
            self.origins.insert(name, from);
        }
        Ok(())
    }
}

/// A value without the spaces around it, or the quotes that an environment file leaves on.
pub(crate) fn unquoted(raw: &str) -> Result<&str, String> {
    if raw.contains([char::REPLACEMENT_CHARACTER, '\0']) {
        return Err("expected UTF-8 text".to_owned());
    }
    let text = raw.trim();
    let inside = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    Ok(inside('"').or_else(|| inside('\'')).unwrap_or(text).trim())
}

/// The known key that is nearest to an unknown one; `None` for a known one.
pub(crate) fn nearest_key(key: &str) -> Option<String> {
    fn nearest<T>(settings: &[Setting<T>], name: &str) -> Option<String> {
        find(settings, name).is_none().then(|| suggestion(name, settings.iter().map(|s| s.key)))
    }
    let in_table = |library: &str, name: &str| {
        let near = nearest(LIBRARY_SETTINGS, name).unwrap_or_else(|| name.to_owned());
        format!("library.{library}.{near}")
    };
    match split_key(key) {
        (Some(_), name) if find(LIBRARY_SETTINGS, &name).is_some() => None,
        (Some(_), name) if find(SETTINGS, &name).is_some() => {
            Some(format!("{name}, above the first table"))
        }
        (Some(library), name) => Some(in_table(&library, &name)),
        (None, key) => match *key.rsplit('.').take(2).collect::<Vec<_>>() {
            ["library" | "libraries"] => Some(in_table("<name>", "sampling_weight")),
            // Such as [mccl] or [libraries.mccl], for which the top-level key would be bad advice.
            [name, table] if table != "collscope" && find(LIBRARY_SETTINGS, name).is_some() => {
                Some(in_table(if table == "library" { "<name>" } else { table }, name))
            }
            _ => nearest(SETTINGS, &key),
        },
    }
}

/// The library that a key is for, if any, and the setting's name.
fn split_key(key: &str) -> (Option<String>, String) {
    let key = key.trim().to_ascii_lowercase().replace('-', "_");
    match key.strip_prefix("library.").and_then(|rest| rest.rsplit_once('.')) {
        Some((library, name)) => (Some(library_key(library)), name.to_owned()),
        None => (None, key),
    }
}

fn find<'a, T>(settings: &'a [Setting<T>], key: &str) -> Option<&'a Setting<T>> {
    settings.iter().find(|setting| setting.key == key)
}
