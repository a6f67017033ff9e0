//! The daemon's modules import one way only.

use std::fs;
use std::path::Path;

/// A module may name only those after it.
const LAYERS: &str = "fuzzing cli tunnel sockets api runtime privileged control host datapath \
                      status state error config sys";

/// What `lib.rs` re-exports, by the module that defines it.
const REEXPORTS: [(&str, &str); 6] = [
    ("tunnel", "Builder Tunnel"),
    ("runtime", "Ending Event Events"),
    ("control", "PeerChanges"),
    ("datapath", "PacketChannel"),
    ("status", "KeyStatus PeerStatus Reason Status"),
    ("error", "Error"),
];

fn layer(name: &str) -> Option<usize> {
    let home = REEXPORTS.iter().find(|(_, items)| items.split(' ').any(|item| item == name));
    LAYERS.split_whitespace().position(|layer| layer == home.map_or(name, |home| home.0))
}

/// The names that follow `crate::`, comments aside.
fn imports(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|it| imports(&it.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code: String = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(|path| path.trim().chars().take_while(|c| c.is_alphanumeric()).collect()).collect()
}

#[test]
fn modules_import_only_those_below_them() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for path in source.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        if matches!(name, "lib" | "main") {
            continue;
        }
        let own = layer(name).unwrap_or_else(|| panic!("give {name} a place among the layers"));
        for import in imports(&path) {
            assert!(layer(&import).is_none_or(|its| its >= own), "{name} imports {import}");
        }
    }
}
