//! One query of the guest's: whether it goes upstream, and which answers come back.
//!
//! A question is rebuilt before it is passed on, so nothing but an admitted name and a type leaves the host.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use ramet_protocol::link::GATEWAY;
use simple_dns::rdata::{OPT, RData};
use simple_dns::{
    CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE, header_buffer,
};

use crate::firewall::Firewall;
use crate::rule::is_label;

/// This many fit in 512 bytes beside the longest name, so no client needs TCP for them.
const MAX_ADDRESSES: usize = 15;
/// The size of datagram that every client takes, and the most that is asked for or sent.
const DATAGRAM_SIZES: RangeInclusive<u16> = 512..=4096;

pub(super) fn is_truncated(response: &[u8]) -> bool {
    let Some(header) = response.first_chunk::<12>() else { return false };
    header_buffer::has_flags(header, PacketFlag::TRUNCATION).unwrap_or(false)
}

pub(crate) struct Query {
    guest_id: u16,
    upstream_id: u16,
    /// The longest datagram that the guest takes.
    max_datagram: u16,
    question: Question<'static>,
    /// In lower case. None if it is no host name, as when a label holds a dot or an escape.
    name: Option<String>,
}

impl Query {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok()?;
        if packet.has_flags(PacketFlag::RESPONSE) || packet.opcode() != OPCODE::StandardQuery {
            return None;
        }
        let guest_id = packet.id();
        let offered_size = packet.opt().map_or(0, |options| options.udp_packet_size);
        let [question] = <[Question; 1]>::try_from(packet.questions).ok()?;
        let labels = question.qname.as_bytes().map(|label| {
            is_label(label).then(|| String::from_utf8_lossy(label).to_ascii_lowercase())
        });
        let name = labels.collect::<Option<Vec<_>>>().map(|labels| labels.join("."));
        Some(Self {
            guest_id,
            upstream_id: fastrand::u16(..),
            max_datagram: offered_size.clamp(*DATAGRAM_SIZES.start(), *DATAGRAM_SIZES.end()),
            question: question.into_owned(),
            name,
        })
    }

    /// The reply, if no resolver needs to be asked.
    pub fn answer_locally(&self, firewall: &mut Firewall) -> Option<Vec<u8>> {
        if !self.name.as_ref().is_some_and(|name| firewall.admit_name(name)) {
            // Clients retry after "refused", but give up at once after this.
            return Some(self.reply(RCODE::NameError, &[]));
        }
        (self.question.qtype == QTYPE::TYPE(TYPE::AAAA)).then(|| self.reply(RCODE::NoError, &[]))
    }

    pub fn for_upstream(&self) -> Vec<u8> {
        let mut packet = Packet::new_query(self.upstream_id);
        packet.set_flags(PacketFlag::RECURSION_DESIRED);
        packet.questions.push(self.question.clone());
        *packet.opt_mut() =
            Some(OPT { opt_codes: Vec::new(), udp_packet_size: *DATAGRAM_SIZES.end(), version: 0 });
        packet.build_bytes_vec().unwrap_or_default()
    }

    /// The reply for a resolver's response, or none if the next resolver should be tried.
    pub fn relay(&self, response: &[u8], firewall: &mut Firewall) -> Option<Vec<u8>> {
        let packet = Packet::parse(response).ok()?;
        if packet.id() != self.upstream_id
            || !matches!(packet.rcode(), RCODE::NoError | RCODE::NameError)
        {
            return None;
        }
        if self.question.qtype != QTYPE::TYPE(TYPE::A) {
            return Some([&self.guest_id.to_be_bytes(), &response[2..]].concat());
        }
        let name = self.name.as_deref()?;
        let address = |record: &ResourceRecord| {
            if let RData::A(a) = &record.rdata {
                Some((Ipv4Addr::from(a.address), record.ttl))
            } else {
                None
            }
        };
        let found: Vec<_> = packet.answers.iter().filter_map(address).take(MAX_ADDRESSES).collect();
        let admitted: Vec<_> = found
            .iter()
            .copied()
            .filter(|&(address, _)| firewall.admit_answer(name, address))
            .collect();
        let all_denied = admitted.is_empty() && !found.is_empty();
        let code = if all_denied { RCODE::NameError } else { packet.rcode() };
        Some(self.reply(code, &admitted))
    }

    /// `reply` if it fits, and else a truncated one, on which the guest asks again over TCP.
    pub fn fit_in_datagram(&self, reply: Vec<u8>) -> Vec<u8> {
        if reply.len() <= self.max_datagram.into() {
            return reply;
        }
        let mut packet = self.empty_reply(RCODE::NoError);
        packet.set_flags(PacketFlag::TRUNCATION);
        packet.build_bytes_vec().unwrap_or_default()
    }

    fn empty_reply(&self, code: RCODE) -> Packet<'_> {
        let mut packet = Packet::new_reply(self.guest_id);
        packet.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *packet.rcode_mut() = code;
        packet.questions.push(self.question.clone());
        packet
    }

    pub fn reply(&self, code: RCODE, addresses: &[(Ipv4Addr, u32)]) -> Vec<u8> {
        let mut packet = self.empty_reply(code);
        for &(address, ttl) in addresses {
            let address = if address == Ipv4Addr::LOCALHOST { GATEWAY } else { address };
            packet.answers.push(ResourceRecord::new(
                self.question.qname.clone(),
                CLASS::IN,
                ttl,
                RData::A(address.into()),
            ));
        }
        packet.build_bytes_vec_compressed().unwrap_or_default()
    }
}
