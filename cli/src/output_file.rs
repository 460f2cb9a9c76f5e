//! Writes output files so that a reader sees the old one or the new one, never a part.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use collscope_model::Job;

/// Where an output's bytes go.
pub type Sink<'a> = BufWriter<&'a mut dyn Write>;

/// Whether the path stands for standard output.
pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-") || path == Path::new("/dev/stdout")
}

/// Refuses an output that would replace a file that the job was read from.
pub fn spare_inputs(out: &Path, named: &[PathBuf], job: &Job) -> Result<()> {
    let Some(out_file) = out.canonicalize().ok().filter(|file| file.is_file()) else {
        return Ok(());
    };
    let mut inputs = named.iter().chain(job.ranks().iter().filter_map(|rank| rank.path.as_ref()));
    if inputs.any(|input| input.canonicalize().is_ok_and(|input| input == out_file)) {
        bail!("cannot write {}: it is one of the inputs", out.display());
    }
    Ok(())
}

/// Replaces the file with what `fill` writes, creating its folder if need be.
pub fn write(path: &Path, fill: impl FnOnce(&mut Sink<'_>) -> io::Result<()>) -> Result<()> {
    let written = match fs::metadata(path) {
        _ if is_stdout(path) => stream(&mut io::stdout().lock(), fill),
        // A rename would put a plain file in place of a pipe or a device.
        Ok(found) if !found.is_file() => {
            File::create(path).and_then(|mut to| stream(&mut to, fill))
        }
        Ok(found) => {
            path.canonicalize().and_then(|to| replace(&to, Some(found.permissions()), fill))
        }
        Err(_) => replace(path, None, fill),
    };
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.with_context(|| format!("cannot write {}", path.display())),
    }
}

fn stream(
    to: &mut dyn Write,
    fill: impl FnOnce(&mut Sink<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let mut sink = BufWriter::with_capacity(1 << 16, to);
    fill(&mut sink)?;
    sink.flush()
}

fn replace(
    path: &Path,
    kept: Option<Permissions>,
    fill: impl FnOnce(&mut Sink<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    if !folder.exists() {
        fs::create_dir_all(folder)?;
    }
    let mut draft = tempfile::Builder::new()
        .prefix(".collscope-")
        .suffix(".tmp")
        // Left to the umask, as for any new file: node_exporter runs as another user.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        // Without the draft's name, which means nothing to the user.
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => io::Error::other("no file can be made in its folder"),
            kind => kind.into(),
        })?;
    stream(draft.as_file_mut(), fill)?;
    if let Some(permissions) = kept {
        draft.as_file().set_permissions(permissions)?;
    }
    draft.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/job.prom");
        write(&path, |out| out.write_all(b"old")).unwrap();
        let error = write(&path, |out| {
            out.write_all(&[b'x'; 1 << 17])?;
            Err(ErrorKind::StorageFull.into())
        });
        assert!(error.unwrap_err().to_string().ends_with("new/job.prom"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }

    #[test]
    fn a_link_and_its_files_mode_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        write(&link, |out| out.write_all(b"new")).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    }
}
