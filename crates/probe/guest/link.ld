/* The guest lies between 1 MiB and its per-CPU areas, which end where the arena starts. */
ENTRY(pvh_start)

PHDRS {
    image PT_LOAD FLAGS(7);
    note PT_NOTE;
}

SECTIONS {
    . = 0x100000;
    .text : { KEEP(*(.ring0)) *(.text .text.*) } :image
    .rodata : { *(.rodata .rodata.*) *(.got .got.*) } :image
    .note : { KEEP(*(.note.pvh)) } :image :note
    .data : { *(.data .data.*) } :image
    .bss : { *(.bss .bss.*) } :image
    ASSERT(. <= 0x180000, "the guest overlaps its per-CPU areas")
    /DISCARD/ : { *(.eh_frame*) *(.gcc_except_table*) *(.note.*) *(.comment) }
}
