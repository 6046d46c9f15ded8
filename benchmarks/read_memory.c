// Reads memory and does next to nothing with it. Several streams at once are faster than one on most
// processors.
#include <stdint.h>

typedef uint64_t Piece __attribute__((vector_size(16)));

enum { LINE = 64, PIECES = LINE / sizeof(Piece), AHEAD = 512 };

uint64_t read_memory(const char *start, int64_t bytes, int streams) {
    const int64_t length = (bytes / streams / LINE - 17) * LINE;  // so that streams meet different cache sets
    Piece seen[PIECES] = {0};
    for (int64_t at = 0; at < length; at += LINE)
        for (int stream = 0; stream < streams; stream++) {
            const char *line = start + stream * length + at;
            __builtin_prefetch(line + AHEAD);
            for (unsigned piece = 0; piece < PIECES; piece++) seen[piece] ^= ((const Piece *)line)[piece];
        }
    const Piece all = seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
    return all[0] ^ all[1];
}
