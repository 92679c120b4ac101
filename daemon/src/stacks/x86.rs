//! What a walk needs to know of x86-64's instructions.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

/// The most bytes of a call instruction, without prefixes.
pub(super) const MAX_CALL_BYTES: usize = 7;
/// The most bytes of a stub that jumps to an import.
pub(super) const MAX_STUB_BYTES: usize = 16;
/// Compilers grow a large frame by pages of this size.
const PAGE: u64 = 4096;

/// Whether these bytes end with a call, so that a return address can follow them.
pub(super) fn ends_with_call(code: &[u8]) -> bool {
    (0..code.len()).any(|start| {
        let instruction = Decoder::new(64, &code[start..], DecoderOptions::NONE).decode();
        instruction.mnemonic() == Mnemonic::Call && start + instruction.len() == code.len()
    })
}

/// Whether these bytes begin with the system call that returns from a signal's handler.
pub(super) fn returns_from_signal(code: &[u8]) -> bool {
    code.starts_with(b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05")
}

/// The least distance from the stack pointer up to the frame pointer, in a function that begins with these bytes.
pub(super) fn least_frame_size(code: &[u8]) -> u64 {
    let mut all = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    let sets_frame_pointer = all.by_ref().any(|it| {
        it.mnemonic() == Mnemonic::Mov
            && (it.op0_register(), it.op1_register()) == (Register::RBP, Register::RSP)
    });
    let saved = [Register::RBX, Register::R12, Register::R13, Register::R14, Register::R15];
    let mut size = 0_u64;
    for it in all.take_while(|it| sets_frame_pointer && it.flow_control() == FlowControl::Next) {
        match it.mnemonic() {
            Mnemonic::Push if saved.contains(&it.op0_register()) => size += 8,
            Mnemonic::Lea if (it.op0_register(), it.memory_base()) == (Register::R11, Register::RSP) => {
                return size.saturating_add(it.memory_displacement64().wrapping_neg());
            }
            Mnemonic::Sub
                if it.op0_register() == Register::RSP
                    && matches!(it.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64) =>
            {
                size = size.saturating_add(it.immediate(1));
                if it.immediate(1) != PAGE {
                    break;
                }
            }
            _ => {}
        }
    }
    // The last 8 bytes may only have aligned the arguments of one call.
    size.saturating_sub(8)
}

/// Where a call goes that ends with these bytes at `end`, if the instruction says.
pub(super) fn call_target(code: &[u8], end: u64) -> Option<u64> {
    let &[0xe8, a, b, c, d] = code.last_chunk()? else { return None };
    Some(end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
}

/// Whether this code of a function grows its frame by a size that it computes, as for `alloca`.
pub(super) fn grows_frame(code: &[u8]) -> bool {
    Decoder::new(64, code, DecoderOptions::NONE).into_iter().any(|it| {
        matches!(it.mnemonic(), Mnemonic::Sub | Mnemonic::Mov)
            && it.op0_register() == Register::RSP
            && ![Register::None, Register::RBP].contains(&it.op1_register())
    })
}

/// Where a call or a jump goes.
pub(super) enum Target {
    Code(u64),
    /// To the address that is stored at this one.
    Slot(u64),
    /// To an address that the code computes, as for a callback.
    Computed,
}

/// The calls of a function at `start`, and its jumps into other functions.
pub(super) fn exits(code: &[u8], start: u64) -> Vec<Target> {
    use FlowControl::{Call, ConditionalBranch, IndirectBranch, IndirectCall, UnconditionalBranch};
    let all = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    let targets = all.filter_map(|it| match it.flow_control() {
        Call | ConditionalBranch | UnconditionalBranch if it.op0_kind() == OpKind::NearBranch64 => {
            let is_outside = it.near_branch64().wrapping_sub(start) >= code.len() as u64;
            is_outside.then_some(Target::Code(it.near_branch64()))
        }
        IndirectCall | IndirectBranch if it.is_ip_rel_memory_operand() => {
            Some(Target::Slot(it.ip_rel_memory_address()))
        }
        IndirectCall | IndirectBranch => Some(Target::Computed),
        _ => None,
    });
    targets.collect()
}

/// Whether this code stores to memory outside its thread's stack, where another thread may look.
pub(super) fn stores_outside_stack(code: &[u8]) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    let mut factory = InstructionInfoFactory::new();
    Decoder::new(64, code, DecoderOptions::NONE).into_iter().any(|instruction| {
        factory.info(&instruction).used_memory().iter().any(|memory| {
            let is_local = memory.base() == Register::RSP
                || memory.base() == Register::RBP && memory.displacement().cast_signed() < 0;
            matches!(memory.access(), Write | CondWrite | ReadWrite | ReadCondWrite) && !is_local
        })
    })
}

/// The slot that the code at `start` jumps through, if it is a stub for an import.
pub(super) fn stub_slot(code: &[u8], start: u64) -> Option<u64> {
    let mut all = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    // mold's stubs first load the import's number.
    let jump = all.find(|it| it.mnemonic() != Mnemonic::Endbr64 && it.op0_register() != Register::R11D)?;
    (jump.flow_control() == FlowControl::IndirectBranch && jump.is_ip_rel_memory_operand())
        .then(|| jump.ip_rel_memory_address())
}
