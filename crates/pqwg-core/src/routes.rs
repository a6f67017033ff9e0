//! Cryptokey routing: the owner of each address, by longest prefix.

use std::net::IpAddr;

use prefix_trie::PrefixMap;

use crate::Prefix;

pub struct Routes<Owner> {
    v4: PrefixMap<(u32, u8), Owner>,
    v6: PrefixMap<(u128, u8), Owner>,
}

/// Evaluates `$body` with the map and the key of `$prefix`'s address family.
macro_rules! by_family {
    ($v4:expr, $v6:expr, $prefix:expr, |$map:ident, $key:ident| $body:expr) => {
        match $prefix.address() {
            IpAddr::V4(address) => {
                let ($map, $key) = ($v4, (address.to_bits(), $prefix.length()));
                $body
            }
            IpAddr::V6(address) => {
                let ($map, $key) = ($v6, (address.to_bits(), $prefix.length()));
                $body
            }
        }
    };
}

impl<Owner> Default for Routes<Owner> {
    fn default() -> Self {
        Routes { v4: PrefixMap::new(), v6: PrefixMap::new() }
    }
}

impl<Owner> Routes<Owner> {
    pub fn lookup(&self, address: IpAddr) -> Option<&Owner> {
        by_family!(&self.v4, &self.v6, Prefix::from(address), |map, key| Some(map.get_lpm(&key)?.1))
    }

    /// The owner of exactly this prefix.
    pub fn owner(&self, prefix: Prefix) -> Option<&Owner> {
        by_family!(&self.v4, &self.v6, prefix, |map, key| map.get(&key))
    }

    /// Returns the former owner.
    pub fn insert(&mut self, prefix: Prefix, owner: Owner) -> Option<Owner> {
        by_family!(&mut self.v4, &mut self.v6, prefix, |map, key| map.insert(key, owner))
    }

    pub fn remove(&mut self, prefix: Prefix) {
        by_family!(&mut self.v4, &mut self.v6, prefix, |map, key| map.remove(&key));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Few distinct bits, so that prefixes often nest.
    fn address() -> impl Strategy<Value = IpAddr> {
        let byte = || prop::sample::select(&[0u8, 1, 128, 255][..]);
        prop_oneof![
            prop::array::uniform4(byte()).prop_map(IpAddr::from),
            (byte(), byte())
                .prop_map(|(a, b)| IpAddr::from([a, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, b])),
        ]
    }

    proptest! {
        #[test]
        fn lookups_equal_a_linear_search(
            edits in prop::collection::vec((address(), 0u8..=128, any::<bool>()), 0..80),
            probes in prop::collection::vec(address(), 20),
        ) {
            let (mut routes, mut list) = (Routes::default(), Vec::new());
            for (address, length, insert) in edits {
                let prefix = Prefix::new(address, length).or(Prefix::new(address, length / 4)).unwrap();
                list.retain(|&other| other != prefix);
                routes.remove(prefix);
                if insert {
                    list.push(prefix);
                    routes.insert(prefix, prefix);
                }
            }
            for probe in probes {
                let longest = list.iter().filter(|prefix| prefix.contains(probe)).max_by_key(|prefix| prefix.length());
                prop_assert_eq!(routes.lookup(probe), longest);
            }
        }
    }
}
