//! Hands a descriptor to each neighbour, over Unix sockets in the abstract namespace.
//!
//! Anyone can call such a socket. So descriptors go only to a name that a rank announced to its
//! group, count only with a password announced beside it, and pass only within one user.

use std::collections::{BTreeMap, VecDeque};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};

use super::failed;
use crate::group::secret;
use crate::model::{Error, MAX_RANKS, Result};
use crate::system::Deadline;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How soon a full socket is tried again.
const RETRY: Duration = Duration::from_millis(5);
/// How often a rank whose descriptor has not come is checked for having given up.
const PROBE: Duration = Duration::from_millis(100);
/// Beyond the neighbours and this many, the oldest silent caller is dropped.
const STRANGERS: usize = 64;

type Password = [u8; 16];
/// The password, then the sender's rank.
type Label = [u8; 24];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    name: u128,
    password: Password,
}

impl Address {
    fn socket(&self) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new_abstract_name(format!("ferry-{:032x}", self.name).as_bytes())
    }

    fn label(&self, sender: usize) -> Label {
        let mut label = Label::default();
        let (password, rank) = label.split_at_mut(size_of::<Password>());
        password.copy_from_slice(&self.password);
        rank.copy_from_slice(&(sender as u64).to_le_bytes());
        label
    }

    fn is_closed(&self) -> bool {
        let call = || net::connect(new_socket()?, &self.socket()?);
        call() == Err(Errno::CONNREFUSED)
    }

    fn deliver(&self, sender: usize, descriptor: BorrowedFd) -> Result<(), Errno> {
        let socket = new_socket()?;
        net::connect(&socket, &self.socket()?)?;
        if !is_same_user(&socket) {
            return Err(Errno::CONNREFUSED);
        }
        send(&socket, &self.label(sender), descriptor)
    }
}

pub struct DescriptorSocket {
    listener: OwnedFd,
    pub address: Address,
}

impl DescriptorSocket {
    pub fn open() -> Result<Self> {
        let address = Address {
            name: u128::from_le_bytes(secret()?),
            password: secret()?,
        };
        let open = || {
            let listener = new_socket()?;
            net::bind(&listener, &address.socket()?)?;
            net::listen(&listener, MAX_RANKS as i32)?;
            Ok(Self { listener, address })
        };
        open().map_err(failed("opening a socket for the windows"))
    }

    /// Gives `own` to each of the `others`, and returns theirs by rank.
    pub fn swap(
        &self,
        rank: usize,
        own: BorrowedFd,
        others: &[(usize, Address)],
        deadline: Deadline,
    ) -> Result<BTreeMap<usize, OwnedFd>> {
        let failed = failed("handing over the windows");
        let (mut unsent, mut gone) = (others.to_vec(), Vec::new());
        let (mut callers, mut received) = (VecDeque::new(), BTreeMap::new());
        let mut probe = Deadline::after(PROBE);
        loop {
            // The living are served even if one has gone, or they would name this rank.
            for (other, address) in std::mem::take(&mut unsent) {
                match address.deliver(rank, own) {
                    Ok(()) => {}
                    Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => {
                        unsent.push((other, address))
                    }
                    Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => gone.push(other),
                    Err(error) => return Err(failed(error)),
                }
            }
            for _ in 0..others.len() {
                match net::accept_with(&self.listener, FLAGS) {
                    Ok(caller) => callers.extend(is_same_user(&caller).then_some(caller)),
                    Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => break,
                    Err(error) => return Err(failed(error)),
                }
            }
            for caller in std::mem::take(&mut callers) {
                match read(&caller) {
                    Ok((label, descriptor)) => {
                        let mut senders = others.iter().map(|other| other.0);
                        if let Some(sender) =
                            senders.find(|&other| self.address.label(other) == label)
                        {
                            // The system drops a descriptor that the process has no room for.
                            received
                                .insert(sender, descriptor.ok_or(Errno::MFILE).map_err(&failed)?);
                        }
                    }
                    Err(Errno::AGAIN | Errno::INTR) => callers.push_back(caller),
                    Err(_) => {}
                }
            }
            callers.drain(..callers.len().saturating_sub(others.len() + STRANGERS));

            let is_awaited = |other: &usize| !received.contains_key(other) && !gone.contains(other);
            let awaited = others.iter().find(|other| is_awaited(&other.0));
            if let Some((other, address)) = awaited.filter(|_| probe.has_passed()) {
                gone.extend(address.is_closed().then_some(other));
                probe = Deadline::after(PROBE);
                continue;
            }
            match (
                awaited.or(unsent.first()).map(|other| other.0),
                gone.first(),
            ) {
                (None, None) => return Ok(received),
                (Some(_), _) if !deadline.has_passed() => {}
                (_, Some(&rank)) => return Err(Error::left(rank)),
                (Some(late), None) => return Err(deadline.missed(rank, late)),
            }
            let sockets = callers.iter().chain([&self.listener]);
            let mut sockets: Vec<_> = sockets
                .map(|socket| PollFd::new(socket, PollFlags::IN))
                .collect();
            let pause = if unsent.is_empty() { PROBE } else { RETRY };
            Deadline::after(pause.min(deadline.left())).watch(&mut sockets);
        }
    }
}

fn new_socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

fn is_same_user(socket: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn send(socket: &OwnedFd, label: &[u8], descriptor: BorrowedFd) -> Result<(), Errno> {
    let descriptors = [descriptor];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(
        socket,
        &[IoSlice::new(label)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .map(drop)
}

/// A label is sent in one piece, so it arrives in one.
fn read(caller: &OwnedFd) -> Result<(Label, Option<OwnedFd>), Errno> {
    let mut label = Label::default();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut label)];
    net::recvmsg(caller, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((label, descriptor))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::super::SharedMemory;
    use super::*;
    use crate::fuzz::{check, damaged};

    #[test]
    fn a_descriptor_under_a_damaged_label_does_not_count() {
        let own = DescriptorSocket::open().unwrap();
        let file = SharedMemory::create(16).unwrap().1;
        // It ends with no zero, so that a shorter label cannot stand for it.
        let sender = usize::MAX;
        let label = own.address.label(sender);
        check(300, damaged(vec![label.into()], &[]), |bytes| {
            let (caller, other) = (new_socket().unwrap(), DescriptorSocket::open().unwrap());
            net::connect(&caller, &own.address.socket().unwrap()).unwrap();
            send(&caller, &bytes, file.as_fd()).unwrap();
            let (others, now) = ([(sender, other.address)], Deadline::after(Duration::ZERO));
            let received = own.swap(0, file.as_fd(), &others, now);
            assert_eq!(received.is_ok(), bytes.starts_with(&label));
        });
    }

    #[test]
    fn only_a_descriptor_with_the_password_counts_and_a_silent_caller_delays_nobody() {
        let (own, other) = (
            DescriptorSocket::open().unwrap(),
            DescriptorSocket::open().unwrap(),
        );
        let file = |bytes| SharedMemory::create(bytes).unwrap().1;
        let swap = |timeout| {
            let others = [(1, other.address)];
            own.swap(0, file(16).as_fd(), &others, Deadline::after(timeout))
        };
        let silent = new_socket().unwrap();
        net::connect(&silent, &own.address.socket().unwrap()).unwrap();
        let guess = Address {
            password: Password::default(),
            ..own.address
        };
        guess.deliver(1, file(32).as_fd()).unwrap();
        let error = swap(Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.missing_rank(), Some(1));

        own.address.deliver(1, file(48).as_fd()).unwrap();
        let received = swap(Duration::from_secs(60)).unwrap();
        assert_eq!(SharedMemory::map(&received[&1]).unwrap().bytes, 48);
    }
}
