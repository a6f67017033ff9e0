//! A smoltcp socket whose buffers are mapped straight from the kernel.
//!
//! A page then takes memory only once it is used, and gives it back when the connection ends. An
//! allocator promises neither.

use std::io;

use memmap2::MmapMut;
use self_cell::{MutBorrow, self_cell};
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};

self_cell!(
    struct Set {
        owner: MutBorrow<MmapMut>,
        #[not_covariant]
        dependent: SocketSet,
    }
);

pub struct MappedSocket {
    set: Set,
    handle: SocketHandle,
}

impl MappedSocket {
    /// With two buffers of this size.
    pub fn new(buffer_size: usize) -> io::Result<MappedSocket> {
        let pages = MmapMut::map_anon(2 * buffer_size)?;
        // Or the first byte could take 2 MiB.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::NoHugePage);
        let mut handle = SocketHandle::default();
        let set = Set::new(MutBorrow::new(pages), |pages| {
            let (receive, send) = pages.borrow_mut().split_at_mut(buffer_size);
            let mut set = SocketSet::new(Vec::with_capacity(1));
            handle = set.add(Socket::new(SocketBuffer::new(receive), SocketBuffer::new(send)));
            set
        });
        Ok(MappedSocket { set, handle })
    }

    pub fn with<T>(&mut self, change: impl FnOnce(&mut Socket) -> T) -> T {
        self.set.with_dependent_mut(|_, set| change(set.get_mut(self.handle)))
    }

    /// As an interface takes it.
    pub fn with_set<T>(&mut self, poll: impl FnOnce(&mut SocketSet) -> T) -> T {
        self.set.with_dependent_mut(|_, set| poll(set))
    }

    pub fn state(&self) -> State {
        self.ask(|socket| socket.state())
    }

    /// Whether it is opening, open or closing.
    pub fn is_active(&self) -> bool {
        self.ask(|socket| socket.is_active())
    }

    pub fn has_unread(&self) -> bool {
        self.ask(|socket| socket.can_recv())
    }

    /// The bytes that are written and not yet acknowledged.
    pub fn queued(&self) -> usize {
        self.ask(|socket| socket.send_queue())
    }

    pub fn buffer_size(&self) -> usize {
        self.ask(|socket| socket.recv_capacity())
    }

    fn ask<T>(&self, question: impl FnOnce(&Socket) -> T) -> T {
        self.set.with_dependent(|_, set| question(set.get(self.handle)))
    }
}
