//! Where a value came from, and what was wrong with it.

use std::fmt;
use std::path::PathBuf;

/// Where a setting's value came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nobody set it.
    #[default]
    Default,
    /// The environment variable of this name.
    Variable(String),
    /// This line of the TOML file, counted from 1.
    File(PathBuf, usize),
    /// The launcher's variables.
    Launcher,
    /// A call of [`Config::set`](crate::Config::set).
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Variable(name) => f.write_str(name),
            Self::File(path, line) => write!(f, "{}:{line}", path.display()),
            Self::Launcher => f.write_str("launcher"),
            Self::Code => f.write_str("code"),
        }
    }
}

/// A setting that cannot be used. The message names the variable, or the file and line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

impl ConfigError {
    pub(crate) fn value(origin: &Origin, key: &str, value: &str, reason: &str) -> Self {
        Self(match origin {
            Origin::Variable(name) => format!("{name}={value:?}: {reason}"),
            Origin::File(..) => format!("{origin}: {key} = {value:?}: {reason}"),
            _ => format!("{key} = {value:?}: {reason}"),
        })
    }
}

/// Points from a name that is not known to the nearest that is.
pub(crate) fn suggestion<S: AsRef<str>>(name: &str, known: impl IntoIterator<Item = S>) -> String {
    let name = name.to_ascii_lowercase();
    let closeness = |candidate: &S| {
        let candidate = candidate.as_ref().to_ascii_lowercase();
        let contained = name.len() > 2 && (candidate.contains(&name) || name.contains(&candidate));
        strsim::normalized_damerau_levenshtein(&name, &candidate) + f64::from(contained) / 4.0
    };
    let nearest = known.into_iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b)));
    nearest.map_or_else(String::new, |nearest| nearest.as_ref().to_owned())
}
