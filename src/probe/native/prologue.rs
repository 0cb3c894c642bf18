//! Decides whether an x86-64 function's first instructions can be moved aside to make room for a jump.

use iced_x86::{Decoder, DecoderOptions, FlowControl};

const JUMP_BYTES: usize = 5;

#[derive(Debug, PartialEq)]
pub struct Prologue {
    pub bytes: Vec<u8>,
    /// Where they hold a 32-bit distance, which must be corrected when they move.
    pub relative_at: Option<usize>,
}

/// The whole instructions that a jump would cover in `code`, a function's body, or why it is best left alone.
pub fn movable(code: &[u8]) -> Result<Prologue, &'static str> {
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let mut relative_at = None;
    while decoder.position() < JUMP_BYTES {
        let start = decoder.position();
        let instruction = decoder.decode();
        let constants = decoder.get_constant_offsets(&instruction);
        let distance = match instruction.flow_control() {
            _ if instruction.is_invalid() => return Err("it is too short to hook"),
            FlowControl::Next if instruction.is_ip_rel_memory_operand() => Some(constants.displacement_offset()),
            FlowControl::Next => None,
            _ if instruction.is_jmp_near() || instruction.is_jcc_near() => Some(constants.immediate_offset()),
            // A moved call would return to code that an exception cannot unwind through.
            _ => return Err("it starts with a call or a short jump"),
        };
        // An instruction with such a distance is five bytes or more, so it is the last.
        relative_at = distance.map(|offset| start + offset);
    }
    let length = decoder.position();
    for instruction in Decoder::with_ip(64, code, 1, DecoderOptions::NONE) {
        if instruction.is_invalid() {
            return Err("its code cannot be decoded");
        }
        // Addresses count from 1 here, since 0 means no branch. A loop back to the very start would nest the wrapper.
        if (1..=length as u64).contains(&instruction.near_branch_target()) {
            return Err("it jumps back into its first instructions");
        }
    }
    Ok(Prologue { bytes: code[..length].to_vec(), relative_at })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_instructions_are_moved() {
        // push rbp; mov rbp, rsp; sub rsp, 16; ret
        let code = [0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 0x10, 0xc3];
        assert_eq!(movable(&code), Ok(Prologue { bytes: code[..8].to_vec(), relative_at: None }));
    }

    #[test]
    fn a_distance_among_them_is_found() {
        // push rbx; mov rax, [rip + 0x100]; ret
        assert_eq!(movable(&[0x53, 0x48, 0x8b, 0x05, 0, 1, 0, 0, 0xc3]).unwrap().relative_at, Some(4));
        // jmp +0x100
        assert_eq!(movable(&[0xe9, 0, 1, 0, 0]).unwrap().relative_at, Some(1));
    }

    #[test]
    fn functions_that_cannot_be_hooked_safely_are_refused() {
        let returns_at_once: &[u8] = &[0x31, 0xc0, 0xc3];
        let calls: &[u8] = &[0x50, 0xe8, 0, 1, 0, 0, 0xc3];
        // xor eax, eax; again: add eax, 1; cmp eax, edi; jne again; ret
        let loops: &[u8] = &[0x31, 0xc0, 0x83, 0xc0, 0x01, 0x39, 0xf8, 0x75, 0xf9, 0xc3];
        for code in [&[], returns_at_once, calls, loops] {
            assert!(movable(code).is_err(), "{code:x?}");
        }
    }
}
