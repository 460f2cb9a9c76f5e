//! How ranks find each other. Rank 0 listens on an abstract socket and hands the shared file to
//! each rank of the same user. The socket, like the file, goes with the process.

use std::io::{self, ErrorKind as IoKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::thread;
use std::time::{Duration, Instant};

use collscope_model::text;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::arena::{Arena, SharedFile};
use super::endpoint::Endpoint;
use super::segment::Segment;
use super::signature::ranks_text;
use super::{MAX_RANKS, sys};
use crate::transport::Setup;
use crate::{Error, ErrorKind};

/// Changes with the layout of anything that ranks share.
const PROTOCOL: u32 = 1;
const TICK: Duration = Duration::from_millis(20);
/// How long one who has connected may take to speak, or a closed listener to go.
const GRACE: Duration = Duration::from_secs(1);

/// Sent by a rank, and sent back with rank 0's own protocol and size.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    protocol: u32,
    size: u32,
    rank: u32,
    /// In the reply: another has come with this rank.
    taken: u32,
}

struct Rendezvous<'a> {
    setup: &'a Setup,
    own: Greeting,
    address: SocketAddr,
    start: Instant,
}

/// Joins the communicator's first segment. Others may not have yet, unless this is rank 0.
pub fn meet(setup: &Setup) -> Result<Endpoint, Error> {
    let (rank, size) = setup.place()?;
    if size as usize > MAX_RANKS {
        return Err(Error::invalid(format!("{size} ranks: shared memory takes 1 to {MAX_RANKS}")));
    }
    let launcher = setup.launcher.as_ref().filter(|launcher| launcher.size == Some(size));
    if let Some(here) = launcher.and_then(|launcher| launcher.local_size).filter(|&n| n < size) {
        return Err(Error::invalid(format!(
            "only {here} of the {size} ranks are on this machine: use the mpi or nccl backend"
        )));
    }
    let name = format!("collscope-{}-{:032x}", sys::user(), digest(&setup.rendezvous));
    let address = SocketAddr::from_abstract_name(name).expect("a short name");
    let own = Greeting { protocol: PROTOCOL, size, rank, taken: 0 };
    let rendezvous = Rendezvous { setup, own, address, start: Instant::now() };
    if rank == 0 { rendezvous.host() } else { rendezvous.visit() }
}

/// FNV-1a: the same in every build, unlike the standard library's hash.
fn digest(text: &str) -> u128 {
    let mix = |hash: u128, byte| (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b);
    text.bytes().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, mix)
}

/// The error for ranks that did not come.
pub fn never_came(name: &str, limit: Duration, absent: Vec<u32>) -> Error {
    let (limit, who) = (text::duration(limit.as_nanos() as u64), ranks_text(&absent));
    let message = format!("connecting {name:?} timed out after {limit}: {who} never came");
    Error::naming(ErrorKind::Timeout, absent, message)
}

impl Rendezvous<'_> {
    fn join(&self, file: SharedFile) -> Result<Endpoint, Error> {
        let Greeting { rank, size, .. } = self.own;
        let arena = Arc::new(Arena::open(file, rank, size)?);
        let offset = match rank {
            0 => Segment::reserve(&arena, size as usize)?,
            _ => Arena::FIRST_SEGMENT,
        };
        let Setup { name, timeout, .. } = self.setup;
        Endpoint::join(arena, offset, rank as usize, (0..size).collect(), name, *timeout)
    }

    fn is_late(&self) -> bool {
        self.start.elapsed() >= self.setup.connect_timeout
    }

    fn error(&self, kind: ErrorKind, ranks: Vec<u32>, problem: &str) -> Error {
        Error::naming(kind, ranks, format!("cannot connect {:?}: {problem}", self.setup.name))
    }

    fn rank_taken(&self, rank: u32) -> Error {
        let rendezvous = &self.setup.rendezvous;
        let problem = format!("there are two of rank {rank}; do two jobs use {rendezvous:?}?");
        self.error(ErrorKind::Mismatch, vec![rank], &problem)
    }

    /// What is wrong with a rank's greeting, given rank 0's reply.
    fn objection(&self, visitor: Greeting, reply: Greeting) -> Option<Error> {
        let Greeting { rank, size, .. } = visitor;
        let problem = if visitor.protocol != reply.protocol {
            format!("ranks 0 and {rank} run different versions of collscope")
        } else if size != reply.size || rank >= size {
            format!("rank 0 expects {} ranks, but rank {rank} expects {size}", reply.size)
        } else {
            return (reply.taken != 0).then(|| self.rank_taken(rank));
        };
        Some(self.error(ErrorKind::Mismatch, vec![0, rank], &problem))
    }

    fn host(&self) -> Result<Endpoint, Error> {
        let endpoint = self.join(SharedFile::create()?)?;
        if endpoint.size > 1 {
            self.admit_all(&endpoint).map_err(|error| endpoint.fail(&error))?;
        }
        Ok(endpoint)
    }

    fn listen(&self) -> Result<UnixListener, Error> {
        loop {
            let listener = UnixListener::bind_addr(&self.address);
            match listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener)) {
                Err(error) if error.kind() == IoKind::AddrInUse => {}
                other => return other.map_err(|error| Error::system("listen for ranks", error)),
            }
            // A child between fork and exec may hold the last communicator's socket for a moment.
            if self.start.elapsed() > GRACE {
                return Err(self.rank_taken(0));
            }
            thread::sleep(TICK);
        }
    }

    /// The socket is closed on return, before any rank can finish and look for the next.
    fn admit_all(&self, endpoint: &Endpoint) -> Result<(), Error> {
        let listener = self.listen()?;
        let mut admitted = vec![false; endpoint.size];
        admitted[0] = true;
        while admitted.contains(&false) {
            match listener.accept() {
                Ok((socket, _)) => {
                    self.admit(socket, endpoint, &mut admitted)?;
                    continue;
                }
                Err(error) if error.kind() == IoKind::WouldBlock => {}
                Err(error) => return Err(Error::system("accept a rank", error)),
            }
            if let Some(error) = endpoint.failure() {
                return Err(error);
            }
            let lost = endpoint.ranks_where(|rank, _| endpoint.is_dead(rank));
            if !lost.is_empty() {
                let problem = format!("{} died or exited", ranks_text(&lost));
                return Err(self.error(ErrorKind::PeerLost, lost, &problem));
            }
            if self.is_late() {
                let absent = endpoint.ranks_where(|_, member| !member.joined.load(Acquire));
                return Err(never_came(&self.setup.name, self.setup.connect_timeout, absent));
            }
            sys::await_readable(&listener, TICK);
        }
        Ok(())
    }

    /// A stranger is ignored, and so is a rank whose connection breaks: it will try again.
    fn admit(
        &self,
        mut socket: UnixStream,
        endpoint: &Endpoint,
        admitted: &mut [bool],
    ) -> Result<(), Error> {
        let mut visitor = Greeting::new_zeroed();
        if sys::peer_user(&socket).ok() != Some(sys::user())
            || socket.set_read_timeout(Some(GRACE)).is_err()
            || socket.read_exact(visitor.as_mut_bytes()).is_err()
        {
            return Ok(());
        }
        let taken = admitted.get(visitor.rank as usize) == Some(&true);
        let reply = Greeting { taken: taken.into(), ..self.own };
        let sent = sys::send(&socket, reply.as_bytes(), Some(endpoint.arena.file.fd()));
        if let Some(error) = self.objection(visitor, reply) {
            return Err(error);
        }
        admitted[visitor.rank as usize] = sent.is_ok();
        Ok(())
    }

    fn visit(&self) -> Result<Endpoint, Error> {
        let mut pause = Duration::from_micros(200);
        loop {
            match self.greet() {
                Ok((reply, file)) => {
                    return self.objection(self.own, reply).map_or_else(|| self.join(file), Err);
                }
                Err(error) => match error.kind() {
                    // Rank 0 is not there yet, is frozen, or has hung up.
                    IoKind::ConnectionRefused | IoKind::ConnectionReset | IoKind::BrokenPipe => {}
                    IoKind::UnexpectedEof | IoKind::WouldBlock | IoKind::Interrupted => {}
                    _ => return Err(Error::system("reach rank 0", error)),
                },
            }
            if self.is_late() {
                return Err(never_came(&self.setup.name, self.setup.connect_timeout, vec![0]));
            }
            thread::sleep(pause);
            pause = (pause * 2).min(TICK);
        }
    }

    fn greet(&self) -> io::Result<(Greeting, SharedFile)> {
        let socket = UnixStream::connect_addr(&self.address)?;
        if sys::peer_user(&socket)? != sys::user() {
            return Err(io::Error::other("another user's process has taken its socket"));
        }
        sys::send(&socket, self.own.as_bytes(), None)?;
        socket.set_nonblocking(true)?;
        let mut reply = Greeting::new_zeroed();
        loop {
            sys::await_readable(&socket, TICK);
            return match sys::receive_file(&socket, reply.as_mut_bytes()) {
                Err(error) if error.kind() == IoKind::WouldBlock && !self.is_late() => continue,
                Err(error) => Err(error),
                Ok((len, _)) if len < size_of_val(&reply) => Err(IoKind::UnexpectedEof.into()),
                Ok((_, None)) => Err(io::Error::from_raw_os_error(libc::EMFILE)),
                Ok((_, Some(fd))) => Ok((reply, SharedFile::adopt(fd)?)),
            };
        }
    }
}
