//! `init`: a new hub's configuration.

use std::path::Path;

use pqwg_core::Protocol;

use crate::config::{
    Address, DEFAULT_PORT, Endpoint, Escaped, Interface, Text, editor, name, prefixes, writer,
};

use super::args::{InitArgs, interface_name};
use super::{Outcome, keys, output, wrong_usage};

pub fn run(args: InitArgs) -> Outcome {
    check_file_name(&args.file)?;
    let port_for = |protocol| args.endpoint.first(protocol).map(Endpoint::port);
    let (port, listen_tcp) =
        (port_for(Protocol::Udp).unwrap_or(DEFAULT_PORT), port_for(Protocol::Tcp));
    if args.endpoint.items().any(|(_, place)| place.port() == 0) {
        return Err(wrong_usage(
            "clients cannot dial port 0; give --endpoint a port from 1 to 65535",
        ));
    }
    let hub = Interface {
        addresses: args.address.into_iter().map(hub_address).collect::<Outcome<_>>()?,
        private_keys: vec![crate::generate_key(args.suite)?],
        key_updates: true,
        listen_port: Some(port),
        listen_tcp,
        public_endpoint: Some(args.endpoint),
        gateway: args.gateway,
        ..Interface::default()
    };
    keys::note_if_weakened(args.suite);

    let mut text = Text::from_iter([
        "# A hub. Enrol clients with `pqwgd peer invite`; pqwgd.conf(5) lists the settings.\n",
        &writer::section(&hub, None),
    ]);
    if hub.gateway.is_none() && cfg!(target_os = "linux") {
        text.push("# To let clients reach each other as well as the hub:\n# Gateway = route\n");
    }
    editor::create(&args.file, &text)?.keep();
    let file = Escaped(args.file.display());
    let tcp = listen_tcp.map(|port| format!(" and TCP port {port}")).unwrap_or_default();
    output::note(format_args!(
        "Wrote {file}. Open UDP port {port}{tcp} in the firewall, then:\n  \
         pqwgd up {file}\n  \
         pqwgd peer invite --config {file} alice"
    ));
    Ok(())
}

pub(super) fn check_file_name(file: &Path) -> Outcome {
    interface_name(&name::of_file(file)).map(drop).map_err(|rule| {
        wrong_usage(&format!("the file gives the interface its name, as in wg0.conf, and {rule}"))
    })
}

/// A network's own address, such as `10.8.0.0/24`, stands for its first host.
fn hub_address(address: Address) -> Outcome<Address> {
    let network = address.network();
    let first_host = prefixes::free_address(network, Vec::new());
    let ip = first_host.filter(|_| address.ip() == network.address()).unwrap_or(address.ip());
    let is_host_route = address.length() == if ip.is_ipv4() { 32 } else { 128 };
    Address::new(ip, address.length()).filter(|_| !is_host_route).ok_or_else(|| {
        let length = if ip.is_ipv4() { 24 } else { 64 };
        wrong_usage(&format!(
            "{address} leaves no address for clients; give a network, such as {ip}/{length}"
        ))
    })
}
