//! Environment variables, from the process or from a test.

use std::collections::BTreeMap;
use std::str::FromStr;

/// The variables that are set. An empty one counts as unset.
pub(crate) struct Environment(BTreeMap<String, String>);

impl Environment {
    /// Bytes that are not UTF-8 become U+FFFD, which is an error only in a variable of ours.
    pub fn of_process() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        Self::new(std::env::vars_os().map(|(name, value)| (text(name), text(value))))
    }

    pub fn new(vars: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let vars = vars.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self(vars.filter(|(_, value): &(String, String)| !value.trim().is_empty()).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The `COLLSCOPE_<KEY>` variables, by their key in lower case.
    pub fn ours(&self) -> Result<BTreeMap<String, String>, envy::Error> {
        envy::prefixed("COLLSCOPE_").from_iter(self.0.clone())
    }
}
