# All the code that runs in ring 0: start-up, interrupts, and the services that ring 3 calls.

.set IMAGE_START, 0x100000
.set CODE32, 0x08
.set CODE64, 0x10
.set DATA, 0x18
.set USER_DATA, 0x23
.set USER_CODE, 0x2b
.set FIRST_TSS, 0x30
.set COM1, 0x3f8
.set USER_FLAGS, 0x202
# An interrupt frame is five words, and the CPU's `Local` starts where its ring 0 stack ends.
.set FRAME, 40

.pushsection .note.pvh, "a", @note
.balign 4
    .long 4, 4, 18                      # XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .long pvh_start
.popsection

.pushsection .ring0, "awx", @progbits
image_start:

# The other CPUs start in real mode, in a copy of this.
.code16
.global trampoline, trampoline_end
trampoline:
    lgdtl %cs:gdt_pointer - trampoline
    mov $1, %eax
    mov %eax, %cr0
    ljmpl $CODE32, $protected_mode
gdt_pointer:
    .word gdt_end - gdt - 1
    .long gdt
trampoline_end:

.code32
.global pvh_start
pvh_start:
    lgdt gdt_pointer
    movl ${LARGE_PAGE}, directories     # Ring 3 maps everything above the first 2 MiB.
    ljmp $CODE32, $protected_mode
protected_mode:
    mov $DATA, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov {APIC} + 0x20, %edi
    shr $24, %edi
    mov $0x620, %eax                    # PAE and SSE
    mov %eax, %cr4
    mov $top_table, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx               # EFER: long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    mov $0x80010033, %eax               # paging, caches and the FPU
    mov %eax, %cr0
    ljmp $CODE64, $long_mode

.code64
long_mode:
    mov %edi, %edi
    mov %ebx, %esi
    imul ${AREA_SIZE}, %edi, %esp
    add ${FIRST_LOCAL}, %esp
    mov %rsp, {TSS} + 4(%rsp)
    movw $104, {TSS} + 102(%rsp)        # No I/O bitmap, so port I/O in ring 3 faults.
    imul $16, %edi, %eax
    add $FIRST_TSS, %eax
    ltr %ax
    lidt idt_pointer
    lea -{RING0_STACK} - 8(%rsp), %rax
    pushq $USER_DATA
    push %rax
    pushq $USER_FLAGS
    pushq $USER_CODE
    pushq ${start}
    iretq

# Ring 3 calls a service by faulting on a one-byte instruction, whose address is in r10. Unlike
# `syscall` and `int`, that works on every hypervisor. The service is in r11.
protection_fault:
    cmp 8(%rsp), %r10
    jne exception_13
    add $8, %rsp
    incq (%rsp)
    jmp *%r11

.global service_wait, service_read, service_write, service_store, service_load
.global service_tsc, service_deadline, service_invalidate, service_off
service_wait:
    cmpb $0, FRAME + {WOKEN}(%rsp)
    jne 2f
    sti
1:  hlt
    jmp 1b
2:  iretq

# Reads at most rsi bytes to rdi, up to the end of a line, and returns their number. An empty
# receiver reads as 0, which saves the exit that asking for its status would cost.
service_read:
    mov $COM1, %edx
    xor %ecx, %ecx
1:  in %dx, %al
    test %al, %al
    jz 2f
    mov %al, (%rdi,%rcx)
    inc %ecx
    cmp $10, %al
    je 2f
    cmp %rsi, %rcx
    jb 1b
2:  mov %ecx, %eax
    iretq

# Writes rsi bytes from rdi to port dx.
service_write:
    mov (%rdi), %al
    out %al, %dx
    inc %rdi
    dec %rsi
    jnz service_write
    iretq

service_store:
    mov %esi, (%rdi)
    iretq

service_load:
    mov (%rdi), %eax
    iretq

service_tsc:
    lfence
    rdtsc
    shl $32, %rdx
    or %rdx, %rax
    iretq

# Sets the TSC deadline to rdi.
service_deadline:
    mov %edi, %eax
    mov %rdi, %rdx
    shr $32, %rdx
    mov $0x6e0, %ecx
    wrmsr
    iretq

service_invalidate:
    invlpg (%rdi)
    iretq

service_off:
    mov $0xfe, %al
    out %al, $0x64
1:  hlt
    jmp 1b

# Ring 0 takes interrupts only in `service_wait`. They return straight to its caller, so one that
# arrives just before the `hlt` is not slept through.
.macro interrupt name, flag
\name:
    testb $3, 8(%rsp)
    jnz 1f
    mov 24(%rsp), %rsp
1:  movb $1, FRAME + \flag(%rsp)
    jmp end_of_interrupt
.endm
interrupt wake_interrupt, {WOKEN}
interrupt serial_interrupt, {INPUT}
interrupt timer_interrupt, {EXPIRED}
end_of_interrupt:
    movb $1, FRAME + {WOKEN}(%rsp)
    push %rax
    mov ${APIC} + 0xb0, %eax
    movl $0, (%rax)
    pop %rax
spurious_interrupt:
    iretq

.irp vector, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19
exception_\vector:
    mov $\vector, %edi
    .if \vector == 8 || (\vector >= 10 && \vector <= 14) || \vector == 17
    pop %rax
    .endif
    jmp exception
.endr
exception:
    mov (%rsp), %rsi
    mov %cr2, %rdx
    lea -1024(%rsp), %rax
    or $8, %rax
    pushq $USER_DATA
    push %rax
    pushq $2
    pushq $USER_CODE
    pushq ${fault}
    iretq

.balign 16
gdt:
    .quad 0
    .quad 0x00cf9b000000ffff, 0x00af9b000000ffff, 0x00cf93000000ffff
    .quad 0x00cff3000000ffff, 0x00affb000000ffff
.set tss, {FIRST_LOCAL} + {TSS}
.rept {MAX_CPUS}
    .quad 103 | tss << 16 | 0x89 << 40, 0
    .set tss, tss + {AREA_SIZE}
.endr
gdt_end:

.macro gate handler
    .word \handler - image_start, CODE64, 0x8e00, IMAGE_START >> 16
    .quad 0
.endm
idt:
.irp vector, 0,1,2,3,4,5,6,7,8,9,10,11,12
    gate exception_\vector
.endr
    gate protection_fault
.irp vector, 14,15,16,17,18,19
    gate exception_\vector
.endr
.org idt + 16 * {WAKE_VECTOR}
    gate wake_interrupt
.org idt + 16 * {SERIAL_VECTOR}
    gate serial_interrupt
.org idt + 16 * {TIMER_VECTOR}
    gate timer_interrupt
.org idt + 16 * {SPURIOUS_VECTOR}
    gate spurious_interrupt
idt_pointer:
    .word idt_pointer - idt - 1
    .quad idt
.popsection

# One page directory for each GiB of the identity map, then one for the window.
.pushsection .data.tables, "aw", @progbits
.balign 4096
top_table:
    .quad directory_table + {TABLE}
.balign 4096
directory_table:
.set directory, 0
.rept {DIRECTORIES}
    .quad directories + directory * 4096 + {TABLE}
    .set directory, directory + 1
.endr
.balign 4096
.popsection

.pushsection .bss.tables, "aw", @nobits
.balign 4096
.global directories, window_table
directories:
    .skip {DIRECTORIES} * 4096
window_table:
    .skip 4096
.popsection
