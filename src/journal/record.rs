//! One event as bytes: a tag, and then packed numbers for the frequent kinds, or JSON for the rest, which can gain
//! fields without a new format.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::OutputKind;
use crate::protocol::Output;
use crate::replay::JournalEvent;
use crate::time::Nanos;

const PASS: u8 = 1;
const RELEASED: u8 = 2;
const SENT: u8 = 3;
const OUTPUT: u8 = 4;
const ENDED: u8 = 5;
const SCRAPE: u8 = 6;

/// In the order of their numbers, which take the two lowest bits of an output's flags.
const KINDS: [OutputKind; 4] = [OutputKind::Content, OutputKind::Reasoning, OutputKind::ToolCall, OutputKind::Empty];
const ASSUMED: u64 = 4;
const MERGED: u64 = 8;
const HAS_TEXT: u64 = 16;

pub fn encode(event: &JournalEvent, bytes: &mut Vec<u8>) {
    match event {
        JournalEvent::Pass(pass) => put_json(PASS, pass, bytes),
        JournalEvent::Released(released) => put_json(RELEASED, released, bytes),
        JournalEvent::Ended(ended) => put_json(ENDED, ended, bytes),
        JournalEvent::Scrape(scrape) => put_json(SCRAPE, scrape, bytes),
        JournalEvent::Sent { key, connecting, connected, sent } => {
            put_numbers(SENT, &[*key, connecting.0 as u64, connected.0 as u64, sent.0 as u64], bytes)
        }
        JournalEvent::Output { key, output: Output { time, kind, tokens, assumed, merged, text } } => {
            let flags = *kind as u64
                | (u64::from(*assumed) * ASSUMED)
                | (u64::from(*merged) * MERGED)
                | (u64::from(text.is_some()) * HAS_TEXT);
            put_numbers(OUTPUT, &[*key, time.0 as u64, (*tokens).into(), flags], bytes);
            if let Some(text) = text {
                put_bytes(text.as_bytes(), bytes);
            }
        }
    }
}

pub fn decode(bytes: &mut &[u8]) -> Option<JournalEvent> {
    Some(match *bytes.split_off_first()? {
        PASS => JournalEvent::Pass(take_json(bytes)?),
        RELEASED => JournalEvent::Released(take_json(bytes)?),
        ENDED => JournalEvent::Ended(take_json(bytes)?),
        SCRAPE => JournalEvent::Scrape(take_json(bytes)?),
        SENT => JournalEvent::Sent {
            key: take_number(bytes)?,
            connecting: take_time(bytes)?,
            connected: take_time(bytes)?,
            sent: take_time(bytes)?,
        },
        OUTPUT => {
            let key = take_number(bytes)?;
            let time = take_time(bytes)?;
            let tokens = take_number(bytes)?;
            let flags = take_number(bytes)?;
            let output = Output {
                time,
                kind: KINDS[flags as usize % KINDS.len()],
                tokens: tokens.try_into().ok()?,
                assumed: flags & ASSUMED != 0,
                merged: flags & MERGED != 0,
                text: if flags & HAS_TEXT != 0 { Some(str::from_utf8(take_bytes(bytes)?).ok()?.into()) } else { None },
            };
            JournalEvent::Output { key, output }
        }
        _ => return None,
    })
}

fn put_json(tag: u8, value: &impl Serialize, bytes: &mut Vec<u8>) {
    bytes.push(tag);
    put_bytes(&serde_json::to_vec(value).unwrap_or_default(), bytes);
}

fn put_numbers(tag: u8, numbers: &[u64], bytes: &mut Vec<u8>) {
    bytes.push(tag);
    numbers.iter().for_each(|number| put_number(*number, bytes));
}

fn put_bytes(content: &[u8], bytes: &mut Vec<u8>) {
    put_number(content.len() as u64, bytes);
    bytes.extend_from_slice(content);
}

/// LEB128: seven bits to a byte, the lowest first.
fn put_number(mut number: u64, bytes: &mut Vec<u8>) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

fn take_time(bytes: &mut &[u8]) -> Option<Nanos> {
    take_number(bytes).map(|number| Nanos(number as i64))
}

fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_number(bytes)?).ok()?;
    bytes.split_off(..length)
}

fn take_json<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    serde_json::from_slice(take_bytes(bytes)?).ok()
}
