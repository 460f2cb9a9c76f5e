//! Reads the file and the environment, each later source over the earlier.

use crate::config::Config;
use crate::environment::Environment;
use crate::error::{ConfigError, Origin, suggestion};
use crate::keys::{nearest_key, unquoted};
use crate::settings::{ALIASES, LIBRARY_VARIABLES, SETTINGS};
use crate::{Launcher, file, launcher, parse, parse_allgather_algo};

/// `COLLSCOPE_*` variables that are not settings.
const OTHER_VARIABLES: [&str; 5] = ["config", "rank", "world_size", "job", "supervisor"];

impl Config {
    /// Reads the TOML file that `COLLSCOPE_CONFIG` names, if any, and then the environment.
    ///
    /// # Errors
    /// The first bad value, or a file that cannot be read. Unknown names are only
    /// [`warnings`](Self::warnings).
    pub fn from_env() -> Result<Self, ConfigError> {
        Loader::run(&Environment::of_process()).strict()
    }

    /// Like [`from_env`](Self::from_env), but a bad value is a warning and the next source holds.
    pub fn from_env_lenient() -> Self {
        Loader::run(&Environment::of_process()).lenient()
    }

    /// Like [`from_env`](Self::from_env), with these variables in place of the process's.
    #[doc(hidden)]
    pub fn from_vars(vars: &[(&str, &str)]) -> Result<Self, ConfigError> {
        Loader::run(&Environment::new(vars.iter().copied())).strict()
    }

    /// Like [`from_env_lenient`](Self::from_env_lenient), with these variables.
    #[doc(hidden)]
    pub fn from_vars_lenient(vars: &[(&str, &str)]) -> Self {
        Loader::run(&Environment::new(vars.iter().copied())).lenient()
    }
}

#[derive(Default)]
struct Loader {
    config: Config,
    errors: Vec<ConfigError>,
}

impl Loader {
    fn run(env: &Environment) -> Self {
        let mut loader = Self::default();
        if let Some(run_id) = Launcher::from_environment(env).and_then(|found| found.run_id()) {
            loader.assign("run_id", &run_id, Origin::Launcher);
        }
        if let Err(error) = loader.read_file(env) {
            loader.errors.push(error);
        }
        match env.ours() {
            Ok(ours) => ours.iter().for_each(|(key, value)| loader.read_ours(key, value)),
            Err(error) => loader.errors.push(ConfigError(format!("COLLSCOPE_*: {error}"))),
        }
        env.iter().for_each(|(name, value)| loader.read_ctrans(name, value));
        loader.errors.extend(launcher::check_ours(env).err());
        loader.warn_of_a_shared_dump_file();
        loader
    }

    fn strict(self) -> Result<Config, ConfigError> {
        self.errors.into_iter().next().map_or(Ok(self.config), Err)
    }

    fn lenient(mut self) -> Config {
        self.config.warnings.extend(self.errors.iter().map(|error| format!("{error}; ignored")));
        self.config
    }

    fn assign(&mut self, key: &str, value: &str, origin: Origin) {
        self.errors.extend(self.config.assign(key, value, origin).err());
    }

    fn read_file(&mut self, env: &Environment) -> Result<(), ConfigError> {
        let raw = env.get("COLLSCOPE_CONFIG").unwrap_or_default();
        let bad = |reason| ConfigError(format!("COLLSCOPE_CONFIG={raw:?}: {reason}"));
        let path = match unquoted(raw).map_err(bad)? {
            "" => return Ok(()),
            path => parse::path(path),
        };
        let text = file::read(&path).map_err(|error| bad(format!("cannot read it: {error}")))?;
        for item in file::parse(&path, text)? {
            let (key, origin) = (item.key, Origin::File(path.clone(), item.line));
            match (nearest_key(&key), item.value) {
                (Some(nearest), _) => self.config.warnings.push(format!(
                    "{origin}: unknown key {key:?} is ignored; the nearest is {nearest}"
                )),
                (None, Ok(value)) => self.assign(&key, &value, origin),
                (None, Err(why)) => {
                    self.errors.push(ConfigError(format!("{origin}: {key}: {why}")))
                }
            }
        }
        Ok(())
    }

    fn read_ours(&mut self, key: &str, value: &str) {
        let variable = |key: &str| format!("COLLSCOPE_{}", key.to_ascii_uppercase());
        if nearest_key(key).is_none() {
            self.assign(key, value, Origin::Variable(variable(key)));
        } else if !OTHER_VARIABLES.contains(&key) && library_variable(&variable(key)).is_none() {
            let known = SETTINGS.iter().map(|s| s.key).chain(["config"]);
            let nearest = for_a_library(key).unwrap_or_else(|| variable(&suggestion(key, known)));
            self.warn_of_variable(&variable(key), &nearest);
        }
    }

    fn warn_of_variable(&mut self, name: &str, nearest: &str) {
        let warning = format!("unknown variable {name} is ignored; the nearest is {nearest}");
        self.config.warnings.push(warning);
    }

    fn warn_of_a_shared_dump_file(&mut self) {
        let is_shared =
            |path: &&String| !["{rank}", "{pid}", "{time}"].iter().any(|own| path.contains(own));
        if let Some(path) = self.config.dump_file.as_ref().filter(is_shared) {
            let origin = self.config.origin("dump_file");
            self.config.warnings.push(format!(
                "{origin}: ranks will overwrite each other's dumps in {path:?}; put {{rank}} in it"
            ));
        }
    }

    fn read_ctrans(&mut self, name: &str, value: &str) {
        let origin = || Origin::Variable(name.to_owned());
        if let Some((_, key)) = ALIASES.iter().find(|(alias, _)| *alias == name) {
            // CTRAN has algorithms that we lack, and a job may be using one of them.
            let is_ctrans = unquoted(value).is_ok_and(|value| {
                value.to_ascii_lowercase().starts_with("ct") && parse_allgather_algo(value).is_err()
            });
            match self.config.assign(key, value, origin()) {
                Err(error) if is_ctrans => self.config.warnings.push(format!("{error}; ignored")),
                outcome => self.errors.extend(outcome.err()),
            }
        } else if let Some(key) = library_variable(name) {
            self.assign(&key, value, origin());
        } else if let Some(nearest) = misspelt_library_variable(name) {
            self.warn_of_variable(name, &nearest);
        }
    }
}

/// The variable that is meant by a key of ours such as `library_mccl_sampling_weight`.
fn for_a_library(key: &str) -> Option<String> {
    LIBRARY_VARIABLES.iter().find_map(|(suffix, setting)| {
        let library = key.strip_suffix(setting)?.strip_suffix('_')?;
        let library = library.strip_prefix("library_").unwrap_or(library);
        Some(library.to_ascii_uppercase() + suffix)
    })
}

/// Libraries have many variables of their own, so only a name that is nearly ours counts.
fn misspelt_library_variable(name: &str) -> Option<String> {
    const TYPOS: usize = 3;
    LIBRARY_VARIABLES.iter().find_map(|(suffix, _)| {
        let start = name.match_indices('_').map(|(at, _)| at).find(|&at| {
            // Every variable of the process comes here, and the length rules out nearly all.
            name[at..].chars().count().abs_diff(suffix.len()) <= TYPOS
                && strsim::levenshtein(&name[at..], suffix) <= TYPOS
        })?;
        (start > 0 && !name.starts_with("COLLSCOPE_"))
            .then(|| format!("{}{suffix}", &name[..start]))
    })
}

/// The key that a variable such as `MCCL_CTRAN_ALGO_PROFILING_SAMPLING_WEIGHT` sets.
fn library_variable(name: &str) -> Option<String> {
    LIBRARY_VARIABLES.iter().find_map(|(suffix, key)| {
        let library = name.strip_suffix(suffix).filter(|library| !library.is_empty())?;
        Some(format!("library.{library}.{key}"))
    })
}
