//! A process's address: the wire version, then each open transport's name and own address.

use rustmx_transport::Unreachable;

/// Changes with any change to an address, or to a frame of a client, of the fabric or of a transport.
pub const WIRE_VERSION: u8 = 6;

pub type Entry<'a> = (&'a str, &'a [u8]);

pub fn encode<'a>(entries: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Vec<u8> {
    let mut bytes = vec![WIRE_VERSION];
    for (transport, address) in entries {
        for field in [transport.as_bytes(), &address] {
            bytes.extend(u16::try_from(field.len()).expect("an address is short").to_le_bytes());
            bytes.extend(field);
        }
    }
    bytes
}

pub fn decode(bytes: &[u8]) -> Result<Vec<Entry<'_>>, Unreachable> {
    let malformed = || Unreachable("its address is malformed".into());
    let (&version, mut rest) = bytes.split_first().ok_or_else(malformed)?;
    if version != WIRE_VERSION {
        return Err(Unreachable(format!(
            "it speaks wire version {version} and we speak {WIRE_VERSION}; install one release of rustmx on every node"
        )));
    }
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let transport = field(&mut rest).and_then(|name| str::from_utf8(name).ok());
        entries.push(transport.zip(field(&mut rest)).ok_or_else(malformed)?);
    }
    Ok(entries)
}

fn field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (field, rest) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
    *bytes = rest;
    Some(field)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn another_wire_version_is_named() {
        let reason = decode(&[WIRE_VERSION + 1]).unwrap_err().0;
        assert!(reason.contains(&format!("wire version {}", WIRE_VERSION + 1)), "{reason}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_decodes_encodes_to_the_same_bytes(tail in prop::collection::vec(0u8..3, 0..12)) {
            let bytes = [vec![WIRE_VERSION], tail].concat();
            if let Ok(entries) = decode(&bytes) {
                prop_assert_eq!(encode(entries.into_iter().map(|(name, address)| (name, address.to_vec()))), bytes.clone());
            }
        }
    }
}
