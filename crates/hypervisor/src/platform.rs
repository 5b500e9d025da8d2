//! Whether a snapshot made on one host can run on another.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub hypervisor: String,
    pub vendor: String,
    pub address_bits: u8,
    pub features: Vec<Feature>,
}

/// The bits of one CPUID register, each of which offers something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feature {
    /// Such as `CPUID.0x7.0:EBX`.
    pub register: String,
    pub bits: u32,
}

impl Platform {
    /// The hypervisor or the CPU vendor of `origin`, if that is not this one's.
    pub fn lacks_kind(&self, origin: &Self) -> Option<String> {
        let Self { hypervisor, vendor, .. } = self;
        if *hypervisor != origin.hypervisor {
            return Some(format!("the {} hypervisor (this is {hypervisor})", origin.hypervisor));
        }
        (*vendor != origin.vendor)
            .then(|| format!("a CPU from {} (this is {vendor})", origin.vendor))
    }

    /// What a guest that booted on `origin` may rely on, and would not find here.
    pub fn lacks(&self, origin: &Self) -> Vec<String> {
        if let Some(kind) = self.lacks_kind(origin) {
            return vec![kind];
        }
        let mut missing = Vec::new();
        if self.address_bits < origin.address_bits {
            let needed = origin.address_bits;
            let here = self.address_bits;
            missing.push(format!("{needed} physical address bits (this has {here})"));
        }
        for Feature { register, bits } in &origin.features {
            let here = self.features.iter().find(|feature| feature.register == *register);
            let absent = bits & !here.map_or(0, |feature| feature.bits);
            let absent = (0..u32::BITS).filter(|bit| absent >> bit & 1 == 1);
            missing.extend(absent.map(|bit| format!("{register} bit {bit}")));
        }
        missing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platform(vendor: &str, bits: u32) -> Platform {
        let features = vec![Feature { register: "CPUID.0x7.0:EBX".into(), bits }];
        Platform { hypervisor: "kvm".into(), vendor: vendor.into(), address_bits: 46, features }
    }

    #[test]
    fn a_host_must_offer_all_that_the_origin_did() {
        assert!(platform("amd", 0b111).lacks(&platform("amd", 0b101)).is_empty());
        assert_eq!(
            platform("amd", 0b011).lacks(&platform("amd", 0b101)),
            ["CPUID.0x7.0:EBX bit 2"]
        );
        assert_eq!(
            platform("amd", 1).lacks(&platform("intel", 1)),
            ["a CPU from intel (this is amd)"]
        );
        let other = Platform { hypervisor: "whp".into(), ..platform("amd", 1) };
        assert_eq!(platform("amd", 1).lacks(&other), ["the whp hypervisor (this is kvm)"]);
    }
}
