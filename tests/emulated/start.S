// The first code of a program that runs with no operating system.

.section .text.unlikely, "ax"  // which the linker puts first
.globl _start
_start:
  // Bochs gives out memory as it is first touched, but has loaded the image as if that were done in order.
  mov $0x3f00000, %eax
1:mov (%rax), %ecx
  add $0x10000, %eax
  cmp $0xc000000, %eax
  jb 1b
  mov $0x1ff000, %rsp
  xor %ecx, %ecx
  xor %edx, %edx
  mov $0xe7, %eax  // turns on the AVX-512 registers
  xsetbv
  fninit
  call run
