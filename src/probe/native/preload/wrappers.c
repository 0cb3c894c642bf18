// The wrappers that replace probed functions: each records a call and passes it on unchanged.
#include "preload.h"

#if defined(__x86_64__)

#define TEXT(number) #number
#define NUMBER(macro) TEXT(macro)

// One wrapper serves any signature with up to 128 bytes of stack arguments. The original starts with the caller's
// registers, and the caller gets back the original's: all of them, because a compiler that has seen a function's body
// may keep values in registers that the ABI would let it change.
//
// The frame, from the stack pointer up: copied stack arguments (0), general registers (128), vector registers (208),
// the original's address (464), `struct call` (480).
_Static_assert(sizeof(struct call) <= 112, "the frame has 112 bytes for it");
_Static_assert(sizeof(struct site) == 88, "the entries step through `sites` by this much");
__asm__(
    ".macro each_register general, vector\n"
    "  .set .Lat, 128\n"
    "  .irp name, rdi, rsi, rdx, rcx, r8, r9, rax, r10, r11\n"
    "    \\general \\name, .Lat\n"
    "    .set .Lat, .Lat + 8\n"
    "  .endr\n"
    "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
    "    \\vector xmm\\n, (208+16*\\n)\n"
    "  .endr\n"
    ".endm\n"
    ".macro save_general name, at\n  mov %\\name, \\at(%rsp)\n.endm\n"
    ".macro load_general name, at\n  mov \\at(%rsp), %\\name\n.endm\n"
    ".macro save_vector name, at\n  movaps %\\name, \\at(%rsp)\n.endm\n"
    ".macro load_vector name, at\n  movaps \\at(%rsp), %\\name\n.endm\n"

    ".pushsection .text\n"
    // Each entry leaves its site's offset below the stack pointer, where the ABI keeps it safe from signals.
    ".balign 32\n"
    ".globl wrapper_entries\n.hidden wrapper_entries\n"
    "wrapper_entries:\n"
    ".set .Lsite, 0\n"
    ".rept " NUMBER(MOST_SITES) "\n"
    "  endbr64\n"
    "  movq $(.Lsite * 88), -16(%rsp)\n"
    "  jmp wrapper\n"
    "  .balign 32\n"
    "  .set .Lsite, .Lsite + 1\n"
    ".endr\n"

    "wrapper:\n"
    "  .cfi_startproc\n"
    "  .cfi_personality 0x1b, call_unwind\n"
    "  push %rbp\n"
    "  .cfi_def_cfa_offset 16\n"
    "  .cfi_offset %rbp, -16\n"
    "  mov %rsp, %rbp\n"
    "  .cfi_def_cfa_register %rbp\n"
    "  sub $608, %rsp\n"
    "  and $-16, %rsp\n"
    "  each_register save_general, save_vector\n"
    "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7\n"
    "    movups (16+16*\\n)(%rbp), %xmm0\n"
    "    movaps %xmm0, (16*\\n)(%rsp)\n"
    "  .endr\n"
    "  lea sites(%rip), %rsi\n"
    "  add -8(%rbp), %rsi\n"
    "  mov (%rsi), %rax\n"
    "  mov %rax, 464(%rsp)\n"
    "  lea 480(%rsp), %rdi\n"
    "  lea 128(%rsp), %rdx\n"
    "  lea 16(%rbp), %rcx\n"
    "  call call_enter\n"
    "  each_register load_general, load_vector\n"
    "  call *464(%rsp)\n"
    "  each_register save_general, save_vector\n"
    "  lea 480(%rsp), %rdi\n"
    "  mov %rax, %rsi\n"
    "  call call_leave\n"
    "  each_register load_general, load_vector\n"
    "  leave\n"
    "  .cfi_def_cfa %rsp, 8\n"
    "  ret\n"
    "  .cfi_endproc\n"
    ".popsection\n");

extern char wrapper_entries[] __attribute__((visibility("hidden")));

void *wrapper_for(int site) { return wrapper_entries + 32 * site; }

#else

// Elsewhere only C functions are wrapped, whose arguments and result are integers and pointers in registers.
#define PARAMETERS uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h

static uint64_t wrap(const struct site *site, PARAMETERS) {
    struct call call;
    call_enter(&call, site, (const uint64_t[]){a, b, c, d, e, f}, NULL);
    uint64_t result = ((uint64_t(*)(PARAMETERS))site->original)(a, b, c, d, e, f, g, h);
    call_leave(&call, result);
    return result;
}

#define EIGHT(each, row) \
    each(row, 0) each(row, 1) each(row, 2) each(row, 3) each(row, 4) each(row, 5) each(row, 6) each(row, 7)
#define ALL(each) \
    EIGHT(each, 0) EIGHT(each, 1) EIGHT(each, 2) EIGHT(each, 3) EIGHT(each, 4) EIGHT(each, 5) \
    EIGHT(each, 6) EIGHT(each, 7) EIGHT(each, 8) EIGHT(each, 9) EIGHT(each, 10) EIGHT(each, 11)
#define DEFINE(row, column) \
    static uint64_t wrapper_##row##_##column(PARAMETERS) { \
        return wrap(&sites[8 * row + column], a, b, c, d, e, f, g, h); \
    }
#define NAME(row, column) (void *)wrapper_##row##_##column,

ALL(DEFINE)

void *wrapper_for(int site) {
    static void *const wrappers[MOST_SITES] = {ALL(NAME)};
    return wrappers[site];
}

#endif
