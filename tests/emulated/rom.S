// From reset to 64-bit mode, with the first gigabyte mapped to itself, and on to start.S.

.code16
.globl _start
_start:
  lgdtl %cs:descriptor - _start
  mov $0x40620, %eax  // PAE, SSE and XSAVE
  mov %eax, %cr4
  mov $tables, %eax
  mov %eax, %cr3
  mov $0xc0000080, %ecx
  rdmsr
  or $0x100, %eax  // long mode
  wrmsr
  mov $0x80000013, %eax  // paging and protection
  mov %eax, %cr0
  ljmpl $8, $0x3f00000

segments: .quad 0, 0x00209b0000000000
descriptor: .word 15
  .long segments

.org 0x1000
tables: .quad tables + 0x1063
.org 0x2000
  .quad tables + 0x2063
.org 0x3000
.rept 512
  .quad (. - tables - 0x2000) / 8 * 0x200000 + 0xe3
.endr

.org 0xfff0
  ljmp $0xf000, $0
.org 0x10000
