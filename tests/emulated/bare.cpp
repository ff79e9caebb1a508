// Runs a kernel with no operating system. The x87 stands in for libm.

extern "C" {
void launch(void (*print)(int));

void run() {
  launch([](int letter) { asm volatile("outb %b0, $0xe9" ::"a"(letter)); });
  for (const char* letter = "Shutdown"; *letter; letter++) asm volatile("outb %0, %w1" ::"a"(*letter), "d"(0x8900));
}

void* memcpy(void* to, const void* from, unsigned long count) {
  void* end = to;
  asm volatile("rep movsb" : "+D"(end), "+S"(from), "+c"(count)::"memory");
  return to;
}

void* memset(void* to, int byte, unsigned long count) {
  void* end = to;
  asm volatile("rep stosb" : "+D"(end), "+c"(count) : "a"(byte) : "memory");
  return to;
}

float logf(float x) { return __builtin_logl(x); }
float log1pf(float x) { return __builtin_logl(1.0L + x); }
float sinf(float x) { return __builtin_sinl(x); }
float expf(float x) { return __builtin_expl(x < -200 ? -200 : x); }
float tanhf(float x) { return 1 - 2 / (__builtin_expl(2.0L * (x > 50 ? 50 : x < -50 ? -50 : x)) + 1); }
float powf(float x, float y) { return y == 2 ? x * x : __builtin_expl(y * __builtin_logl(x)); }
}
