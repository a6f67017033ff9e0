//! Starting a tunnel with a network stack of its own.

use super::{Builder, Tunnel};
use crate::runtime::Runtime;
use crate::sockets::Sockets;
use crate::{Error, config};

impl Builder {
    /// Carries the traffic of [`Sockets`], with no privileges and no interface. Of the host's
    /// settings in the configuration, `Address`, `DNS` and `MTU` apply to these sockets. The rest,
    /// and the hooks, are not used.
    ///
    /// TCP runs in a task on the caller's runtime. This comes with the feature `sockets`.
    pub async fn start_with_sockets(self) -> Result<(Tunnel, Sockets), Error> {
        let (tunnel, packets) = self.start_in_process().await?;
        let (interface, device, mtu) = tunnel.handle.query(Runtime::for_sockets).await?;
        if interface.addresses.is_empty() {
            tunnel.shutdown().await?;
            let cause = "sockets need an address in the tunnel; set Address under [Interface]";
            return Err(config::Error::new(cause).into());
        }
        Ok((tunnel, Sockets::new(packets, interface, device, mtu)))
    }
}
