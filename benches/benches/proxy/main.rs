//! `pqwgd proxy` beside onetun and a forwarder on wireguard-go's netstack.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod relay;

fn main() {
    #[cfg(target_os = "linux")]
    linux::main();
    #[cfg(not(target_os = "linux"))]
    eprintln!("This benchmark needs Linux's network namespaces.");
}
