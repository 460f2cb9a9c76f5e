//! The assembly between an exported name and its wrapper. Rust cannot read its own return address,
//! which is the op's call site.

use std::arch::naked_asm;

/// Defines the function `$name`, which jumps on with its `Export` in a scratch register.
macro_rules! export {
    ($name:expr) => {
        const _: () = {
            use std::sync::atomic::AtomicPtr;

            static EXPORT: $crate::Export = $crate::Export {
                handler: $crate::first_call,
                jump: AtomicPtr::new($crate::stub::save_and_call as *mut _),
                wrapper: AtomicPtr::new(&raw const EXPORT as *mut _),
                name: concat!($name, "\0").as_ptr().cast(),
            };

            #[unsafe(naked)]
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn stub() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    "endbr64",
                    "lea r11, [rip + {export}]",
                    "jmp qword ptr [r11 + 8]",
                    export = sym EXPORT,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    "hint #34",
                    "adrp x16, {export}",
                    "add x16, x16, :lo12:{export}",
                    "ldr x17, [x16, #8]",
                    "br x17",
                    export = sym EXPORT,
                );
            }
        };
    };
}

pub(crate) use export;

/// Builds a [`Frame`](crate::Frame) and calls the wrapper's handler. The arguments that came in
/// registers go just below those on the stack, so the return address has to move out of their way.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn save_and_call() {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        "mov r10, [rsp]",
        ".cfi_register rip, r10",
        "sub rsp, 56",
        ".cfi_def_cfa_offset 64",
        "mov [rsp], rbp",
        "mov [rsp + 8], r10",
        ".cfi_offset rip, -56",
        "mov [rsp + 16], rdi",
        "mov [rsp + 24], rsi",
        "mov [rsp + 32], rdx",
        "mov [rsp + 40], rcx",
        "mov [rsp + 48], r8",
        "mov [rsp + 56], r9",
        "mov rdi, [r11 + 16]",
        "mov rsi, rsp",
        "call qword ptr [rdi]",
        "mov r10, [rsp + 8]",
        "mov [rsp + 56], r10",
        ".cfi_offset rip, -8",
        "add rsp, 56",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
    )
}

/// Builds a [`Frame`](crate::Frame) and calls the wrapper's handler.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
pub(crate) unsafe extern "C-unwind" fn save_and_call() {
    naked_asm!(
        ".cfi_startproc",
        "hint #34",
        "stp x29, x30, [sp, #-80]!",
        ".cfi_def_cfa_offset 80",
        ".cfi_offset x29, -80",
        ".cfi_offset x30, -72",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "stp x2, x3, [sp, #32]",
        "stp x4, x5, [sp, #48]",
        "stp x6, x7, [sp, #64]",
        "ldr x0, [x16, #16]",
        "mov x1, sp",
        "ldr x17, [x0]",
        "blr x17",
        "ldp x29, x30, [sp], #80",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    )
}
