//! Hubs with thousands of peers: loading, idling, changing and restarting.

#[cfg(target_os = "linux")]
mod changes;
#[cfg(target_os = "linux")]
mod hubs;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod rotation;

fn main() {
    #[cfg(target_os = "linux")]
    linux::main();
    #[cfg(not(target_os = "linux"))]
    eprintln!("This benchmark needs Linux's network namespaces.");
}
