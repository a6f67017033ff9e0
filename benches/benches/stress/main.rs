//! A hub on a bad day: floods, an overfull link, absent peers and outages.

#[cfg(target_os = "linux")]
mod handshakes;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod outages;

fn main() {
    #[cfg(target_os = "linux")]
    linux::main();
    #[cfg(not(target_os = "linux"))]
    eprintln!("This benchmark needs Linux's network namespaces.");
}
