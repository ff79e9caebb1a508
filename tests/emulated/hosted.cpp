// Runs a kernel as a Linux program.

#include <stdio.h>
#include <sys/mman.h>

extern "C" void launch(void (*print)(int));

int main() {
  constexpr long BYTES = 1l << 30;
  void* block = mmap(reinterpret_cast<void*>(0x4000000), BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (!fread(block, 1, BYTES, fopen("block", "rb"))) return 1;
  launch([](int letter) { putchar(letter); });
}
