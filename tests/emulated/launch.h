// Appended to a kernel's source: runs ENTRY on the block, one task at a time, and prints the status and what it wrote.

using namespace qgen;

static char* const BLOCK = reinterpret_cast<char*>(0x4000000);
alignas(64) static char scratch_memory[8 << 20], shared_memory[8 << 20];

static void* poisoned(char* memory, int64 bytes) {
  for (int64 at = 0; at < bytes; at += 8) store<int64>(memory + at, -1);
  return bytes <= int64(sizeof scratch_memory) ? memory : nullptr;
}

extern "C" void launch(void (*print)(int)) {
  const Pool pool = {
      [](const Job& job, int) {
        void* scratch = poisoned(scratch_memory, job.scratch_bytes);
        for (int64 index = 0; index < job.count; index++) job.task(job.context, index, scratch);
        return true;
      },
      [](int64 bytes) { return poisoned(shared_memory, bytes); },
  };
  const int64* header = reinterpret_cast<const int64*>(BLOCK);
  const int status = ENTRY(*reinterpret_cast<const Args*>(header + 3), pool, int(header[2]));
  print('<'), print('<'), print('0' + status);
  for (int64 at = header[0]; at < header[1]; at++) print('a' + (BLOCK[at] >> 4 & 15)), print('a' + (BLOCK[at] & 15));
  print('>'), print('>'), print('\n');
}
